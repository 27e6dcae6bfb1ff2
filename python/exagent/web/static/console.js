// Every page works without this script. It keeps the inbox and a run up to date, and shows times
// in the reader's own zone.
"use strict";

const INBOX_MS = 2000;
const HOLD_MS = 700;
const byId = (id) => document.getElementById(id);
const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

const exact = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "long" });
const short = new Intl.DateTimeFormat("en", { dateStyle: "medium", timeStyle: "short" });
const relative = new Intl.RelativeTimeFormat("en");

function showTimes() {
  for (const element of document.querySelectorAll("time")) {
    const time = new Date(element.dateTime);
    const minutes = Math.trunc((time - Date.now()) / 60000);
    element.title = exact.format(time);
    if (element.closest(".exact") || Math.abs(minutes) >= 24 * 60) element.textContent = short.format(time);
    else if (Math.abs(minutes) >= 60) element.textContent = relative.format(Math.round(minutes / 60), "hour");
    else if (minutes) element.textContent = relative.format(minutes, "minute");
    else element.textContent = time - Date.now() > 5000 ? "within a minute" : "just now";
  }
}

async function thisPageAgain() {
  const response = await fetch(location.href, { headers: { accept: "text/html" }, redirect: "error" });
  if (!response.ok) throw new Error(`The server answered ${response.status}.`);
  // A style would not be applied there, but the browser would still report it.
  const text = await response.text();
  return new DOMParser().parseFromString(text.slice(text.indexOf("<body>")), "text/html");
}

function replaceIfChanged(element, fresh) {
  if (element.dataset.source === fresh.innerHTML) return;
  element.dataset.source = fresh.innerHTML;
  const focused = element.contains(document.activeElement) && document.activeElement.href;
  element.replaceChildren(...fresh.childNodes);
  [...element.querySelectorAll("a")].find((link) => link.href === focused)?.focus();
}

function holdClicks() {
  byId("inbox").inert = true;
  setTimeout(() => (byId("inbox").inert = false), HOLD_MS);
}

// No button may move under a pointer that is about to press it. So a card that is settled keeps its
// place and its size, and new ones go to the end.
function updateInbox(page) {
  const list = byId("inbox");
  const fresh = new Map([...page.querySelectorAll("[data-item]")].map((it) => [it.dataset.version, it]));
  const last = page.getElementById("more") && [...fresh.values()].at(-1).dataset.item;
  for (const card of list.children) {
    const now = fresh.get(card.dataset.version);
    if (!now && last && card.dataset.item > last) continue; // It may only be on the next page.
    fresh.delete(card.dataset.version);
    card.classList.toggle("settled", !now);
    for (const control of card.querySelectorAll("input, button, select, textarea")) {
      control.disabled = !now;
      if (!now) control.checked = false;
    }
    if (!now) continue;
    card.querySelector(".votes b")?.parentNode.replaceWith(now.querySelector(".votes b").parentNode);
    // But news, such as what the user has written since, may change the decision. Clicks wait.
    const [news, newsNow] = [card, now].map((each) => each.querySelector(".news"));
    if (news?.textContent !== newsNow?.textContent) {
      news.replaceWith(newsNow);
      holdClicks();
    }
  }
  list.append(...fresh.values());
  for (const id of ["elsewhere", "end"]) replaceIfChanged(byId(id), page.getElementById(id));
  countSelected();
}

function countSelected() {
  const count = document.querySelectorAll("[form=several]:checked").length;
  byId("selected").textContent = `${count} selected`;
}

async function keepInboxLive() {
  const address = new URL(location);
  // The second half of a double click must not land on the request that has moved up.
  if (address.searchParams.has("done")) holdClicks();
  address.searchParams.delete("done"); // A reload is not to say it again.
  history.replaceState(null, "", address);
  document.addEventListener("change", countSelected);
  byId("select-all").addEventListener("click", () => {
    for (const box of document.querySelectorAll("[form=several]:enabled")) box.checked = true;
    countSelected();
  });
  for (;;) {
    await pause(INBOX_MS);
    if (document.hidden) continue;
    const page = await thisPageAgain().catch(() => null);
    byId("offline").hidden = page !== null;
    if (page) updateInbox(page);
    showTimes();
  }
}

function keepRunLive() {
  const live = byId("live");
  const arriving = new Map();
  let source = null;
  let isStale = false;
  let isReading = false;

  async function readAgain() {
    isStale = true;
    if (isReading) return;
    isReading = true;
    while (isStale) {
      isStale = false;
      const [began, ended] = [Date.now(), [...live.querySelectorAll(".ended")]];
      const page = await thisPageAgain().catch(() => null);
      if (page) {
        replaceIfChanged(byId("run"), page.getElementById("run"));
        for (const item of ended) item.remove();
        showTimes();
      }
      await pause(Math.max(300, 5 * (Date.now() - began))); // A long run is slow to read.
    }
    isReading = false;
  }

  function itemFor(path) {
    if (!arriving.has(path)) {
      const item = Object.assign(document.createElement("li"), { className: "assistant" });
      const speaker = Object.assign(document.createElement("span"), { className: "speaker" });
      speaker.textContent = `${path} is writing`;
      item.append(speaker, Object.assign(document.createElement("p"), { className: "text" }));
      live.append(item);
      arriving.set(path, item);
    }
    return arriving.get(path);
  }

  function hear(message) {
    const news = JSON.parse(message.data);
    if (news.text) itemFor(news.path).lastChild.append(news.text);
    if (news.voided) arriving.get(news.path)?.remove();
    if (news.ended) arriving.get(news.path)?.classList.add("ended");
    if (news.voided || news.ended) arriving.delete(news.path);
    if (news.status) readAgain();
    if (news.final) source.close();
  }

  // A browser has few connections to each host, so a hidden tab gives up its own.
  function connect() {
    source?.close();
    if (document.hidden) return;
    source = new EventSource(byId("run").dataset.live);
    source.onmessage = hear;
    source.onopen = () => {
      arriving.clear(); // The text so far comes again.
      live.replaceChildren();
    };
  }

  document.addEventListener("visibilitychange", connect);
  connect();
}

showTimes();
if (byId("inbox")) keepInboxLive();
if (byId("run")?.dataset.live) keepRunLive();
