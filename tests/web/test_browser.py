"""Real pages in Chromium, which talks only to servers that these tests start."""

import subprocess
import sys
from contextlib import ExitStack, contextmanager
from datetime import datetime, timedelta
from urllib.parse import urlencode

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from exagent import Approval, Runtime, tool
from exagent.web import console
from tests.support import ROOT, free_port, is_listening, require, until
from tests.support.office import Office
from tests.support.speaking import Speaker, working
from tests.support.web import by_cookie, served

PHONE = {"viewport": {"width": 360, "height": 700}, "color_scheme": "dark", "has_touch": True}
MARKUP = """"'></textarea></title><img src=x onerror=alert(1)><script>alert(1)</script>{{7*7}}"""
expect.set_options(timeout=60_000)


@pytest.fixture
def window():
    """Opens a window of its own for a user. None may have a dialog, or an error in its script."""
    faults = []
    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=require("chromium"), args=[offline])

        def open_window(address, name, **options):
            context = browser.new_context(**options)
            context.add_cookies(
                [{"name": "name", "value": name, "domain": "127.0.0.1", "path": "/"}]
            )
            page = context.new_page()
            for event in ("dialog", "pageerror"):
                page.on(event, lambda fault: faults.append(fault))
            page.on("console", lambda it: "Content Security" in it.text and faults.append(it.text))
            page.goto(address)
            return page

        yield open_window
        browser.close()
    assert faults == []


def assert_usable(page):
    found = Axe().run(page).response["violations"]
    serious = [each for each in found if each["impact"] in ("serious", "critical")]
    assert [(page.url, each["id"], each["nodes"][0]["html"]) for each in serious] == []
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), page.url


@contextmanager
def process(folder, *arguments):
    """It ends with a kill."""
    with subprocess.Popen([sys.executable, "-m", *map(str, arguments)], cwd=folder) as started:
        try:
            yield started
        finally:
            started.kill()


def test_the_support_service_pays_once_through_a_kill_and_a_restart(
    window, tmp_path, location, monkeypatch
):
    monkeypatch.setenv("EXAGENT_DB", location)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "examples"), prepend=":")
    port, bank = free_port(), tmp_path / "bank.txt"
    address = f"http://127.0.0.1:{port}"
    web_tier = ("uvicorn", "support_service:app", "--port", port, "--log-level", "error")
    worker = ("exagent", "worker", "support_service:support", "--lease", 2)
    promise = "I am sorry that it went wrong. I will ask for your money back."

    with ExitStack() as stack:
        first = [stack.enter_context(process(tmp_path, *each)) for each in (web_tier, worker)]
        until(lambda: is_listening(port))
        customer = window(address, "u7")
        lead = window(f"{address}/agents/", "team-lead")
        customer.evaluate("""() => {
            window.texts = new Set();
            const note = () => texts.add(document.querySelector(".assistant")?.textContent);
            new MutationObserver(note).observe(document.body, { childList: true, subtree: true });
        }""")
        customer.get_by_label("Your message").fill("Refund A1")
        customer.keyboard.press("Enter")
        expect(customer.get_by_role("status")).to_have_text("This is waiting for approval.")
        stages = [each for each in customer.evaluate("[...texts]") if each]
        assert (len(stages) > 2, all(map(promise.startswith, stages))) == (True, True)
        assert_usable(customer)

        lead.get_by_role("button", name="Approve", exact=True).focus()  # It has come by itself.
        lead.keyboard.press("Enter")
        expect(lead.get_by_text("You have approved this")).to_be_visible()
        finance = window(f"{address}/agents/", "finance", **PHONE)
        finance.get_by_role("link", name="Refund order A1").tap()
        expect(finance.get_by_text("1 of 2")).to_be_visible()
        assert not bank.exists()
        finance.get_by_role("button", name="Approve", exact=True).tap()

        until(lambda: bank.exists() and bank.read_text())
        for each in reversed(first):
            each.kill()
            each.wait()
        with Runtime(location) as rt:
            assert [each.status for each in rt.runs()] == ["running"]
        for each in (web_tier, worker):
            stack.enter_context(process(tmp_path, *each))

        wanted = ["Refund A1", promise, "A1 is refunded."]
        expect(customer.locator("#messages p")).to_have_text(wanted)
        expect(lead.locator(".settled")).to_have_count(1)
        customer.reload()
        expect(customer.locator("#messages p")).to_have_text(wanted)
    assert [line.split()[1:] for line in bank.read_text().splitlines()] == [["u7", "A1"]]


@pytest.mark.parametrize("screen", [{}, PHONE], ids=["light desktop", "dark phone"])
def test_markup_stays_text_and_axe_finds_no_serious_fault_on_any_page(window, memory_rt, screen):
    office = Office(memory_rt.scoped(f"space{MARKUP}"), MARKUP)
    memory_rt.call(tool(lambda: 1, name="pay", approval=True))
    with served(console(memory_rt, auth=by_cookie)) as address:
        assert_usable(window(address, "stranger", **screen))
        assert_usable(window(address, "rival", **screen))
        page = window(address, "admin", **screen)
        errors = [("run", {"id": MARKUP}), ("runs", {"agent": MARKUP, "label": f"a={MARKUP}"})]
        for path, query in [*office.pages(), *errors]:
            page.goto(f"{address}/{path}?{urlencode(query | {'namespace': office.rt.namespace})}")
            page.evaluate("document.querySelectorAll('details').forEach(it => it.open = true)")
            assert page.locator("body img, body script").count() == 0
            assert "{{7*7}}" in page.inner_text("main")
            if path != "run" or query["id"] in (office.turn, f"failed{MARKUP}", MARKUP):
                assert_usable(page)


def behind_a_proxy(app):
    """The app is told nothing of the prefix, or of the host that the browser has asked for."""

    async def proxy(scope, receive, send):
        assert scope["path"].startswith("/ops/console/")
        headers = [(name, b"backend" if name == b"host" else it) for name, it in scope["headers"]]
        path = scope["path"].removeprefix("/ops/console")
        await app(
            scope | {"path": path, "raw_path": path.encode(), "headers": headers}, receive, send
        )

    return proxy


def test_the_inbox_is_live_and_moves_nothing_that_is_about_to_be_pressed(window, memory_rt, bank):
    def pay(cents: int) -> None:
        bank.append(cents)

    payment = tool(pay, approval=Approval(summary=lambda cents: f"Pay {cents}"))
    runs = [memory_rt.call(payment, {"cents": cents}) for cents in (1, 2, 3)]
    with served(behind_a_proxy(console(memory_rt, auth=by_cookie))) as address:
        page = window(f"{address}/ops/console/", "ann")
        for cents in (1, 2):
            page.get_by_role("checkbox", name=f"Pay {cents}").check()
        page.keyboard.press("Enter")
        place = (third := page.locator(".card").nth(2)).bounding_box()
        memory_rt.deny(runs[0].pending[0].id, by="bob")
        runs.append(memory_rt.call(payment, {"cents": 4}))
        expect(page.locator(".card")).to_have_count(4)
        expect(page.locator(".settled")).to_have_count(1)
        assert (third.bounding_box(), len(memory_rt.pending())) == (place, 3)

        page.get_by_role("button", name="Approve selected").click()
        page.get_by_role("link", name="Pay 3").click()
        page.get_by_text("Edit…").click()
        expect(page.get_by_role("button", name="Approve", exact=True)).to_be_hidden()
        page.get_by_label("cents").fill("30")
        page.keyboard.press("Enter")
        expect(page.locator("#done")).to_contain_text("Approved with your changes")
    for run in runs:
        memory_rt.resume(run.id)
    assert bank == [2, 30]


def test_a_runs_page_shows_a_workers_text_as_it_arrives_and_then_once(window, tmp_path):
    speaker, path = Speaker([MARKUP]), tmp_path / "runs.db"
    with (
        working(path, speaker.agent),
        Runtime(path) as rt,
        served(console(rt, auth=by_cookie)) as address,
    ):
        rt.submit(speaker.agent, "Go", id="r")
        page = window(f"{address}/run?id=r", "reader")
        expect(page.locator("#live p")).to_have_text(MARKUP)
        speaker.may_end.set()
        expect(page.locator("h1")).to_contain_text("Succeeded")
        expect(page.locator(".assistant p")).to_have_text([f"{MARKUP} three"])


def test_a_double_click_does_not_approve_the_next_request_too(window, memory_rt):
    payment = tool(lambda cents: None, name="pay", approval=True)
    runs = [memory_rt.call(payment, {"cents": cents}) for cents in (1, 9999)]
    with served(console(memory_rt, auth=by_cookie)) as address:
        page = window(f"{address}/?done=approved", "ann")
        page.clock.pause_at(datetime.now() + timedelta(minutes=1))
        page.clock.run_for(1000)
        (button := page.get_by_role("button", name="Approve", exact=True).first).hover()
        page.evaluate("scrollTo(0, 0)")
        place = button.bounding_box()
        with page.expect_navigation():
            page.mouse.click(place["x"] + 5, place["y"] + 5)
        assert page.locator(".card .primary").bounding_box() == place
        page.mouse.click(place["x"] + 5, place["y"] + 5)
        page.wait_for_timeout(300)
    assert [each.run_id for each in memory_rt.pending()] == [runs[1].id]
