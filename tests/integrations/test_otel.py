"""With the real OpenTelemetry SDK."""

import subprocess
import sys
import time

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import exagent
from exagent import Agent, Context, Parallel, Runtime, ToolCall, tool
from exagent.integrations.otel import OpenTelemetry
from exagent.testing import ScriptedModel
from tests.support import scripted
from tests.support.provider import KEY, Raw, error, stream
from tests.support.wire import FORMATS, Say


class Sdk:
    def __init__(self):
        self.exporter, self.reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.tracers, self.meters = TracerProvider(), MeterProvider([self.reader])
        self.tracers.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = self.tracers.get_tracer("app").start_as_current_span

    def tracing(self, **options):
        return OpenTelemetry(tracer_provider=self.tracers, meter_provider=self.meters, **options)

    @property
    def spans(self):
        return self.exporter.get_finished_spans()

    def paths(self):
        by_id = {span.context.span_id: span for span in self.spans}

        def path(span):
            return f"{path(by_id[span.parent.span_id])} > {span.name}" if span.parent else span.name

        return sorted(map(path, self.spans))

    def everything(self):
        return (
            "".join(span.to_json() for span in self.spans)
            + self.reader.get_metrics_data().to_json()
        )


@pytest.fixture
def sdk():
    return Sdk()


def test_parents_hold_across_threads_delegation_and_resume(sdk, store):
    @tool(approval=True)
    def pay():
        with sdk.span("bank"):
            pass

    child = Agent("child", ScriptedModel([ToolCall("pay"), "paid"]), tools=[pay])
    agent = scripted([ToolCall("child", {"prompt": "Pay"}), "done"], child)
    with Runtime(store, tracing=sdk.tracing()) as rt, sdk.span("request"):
        rt.approve(rt.run(agent, "Go", id="r").pending[0].id, by="ops")
    with Runtime(store, agents=[agent], tracing=sdk.tracing()) as rt, sdk.span("cron") as cron:
        rt.resume("r")
    first = "request > invoke_agent agent"
    second = f"{first} > invoke_agent agent"
    below = ["", " > chat scripted", " > execute_tool child"]
    below += [
        f" > execute_tool child > invoke_agent child{rest}" for rest in ("", " > chat scripted")
    ]
    paying = f"{second} > execute_tool child > invoke_agent child > execute_tool pay"
    expected = [root + rest for root in (first, second) for rest in below]
    assert sdk.paths() == sorted([*expected, paying, f"{paying} > bank", "request", "cron"])
    (linked,) = (span for span in sdk.spans if span.links)
    assert (linked.links[0].context.span_id, linked.attributes["exagent.status"]) == (
        cron.get_span_context().span_id,
        "succeeded",
    )


def test_flows_and_children_of_tools_and_concurrent_branches(sdk):
    @tool(effect="read")
    async def ask(ctx: Context):
        return await ctx.run(Agent("inner", ScriptedModel(["hi"])), "Go")

    flow = Parallel("both", branches={"a": ask, "b": scripted(["ok"])})
    exagent.run(flow, "Go", tracing=sdk.tracing())
    assert [path.removeprefix("invoke_workflow both") for path in sdk.paths()] == [
        "",
        " > execute_tool ask",
        " > execute_tool ask > invoke_agent inner",
        " > execute_tool ask > invoke_agent inner > chat scripted",
        " > invoke_agent agent",
        " > invoke_agent agent > chat scripted",
    ]


def secretive(provider):
    @tool(effect="read", retries=0)
    def lookup(card: str):
        if card == "4111-b":
            raise OSError("4111-error")
        return "4111-result"

    calls = [("1", "lookup", '{"card": "4111-a"}'), ("2", "lookup", '{"card": "4111-b"}')]
    provider.replies += [
        error(500, f"4111 {KEY}"),
        Say("4111-text", calls),
        Say("4111-answer", usage=(30, 4, 20)),
    ]
    return Agent(
        "a", provider.model(), instructions="4111-rules", tools=[lookup], on_tool_error="report"
    )


def test_by_default_there_are_figures_and_errors_but_no_content_and_no_key(sdk, provider):
    exagent.run(
        secretive(provider), "4111-prompt", context={"card": "4111-context"}, tracing=sdk.tracing()
    )
    assert ("4111-" in sdk.everything(), KEY in sdk.everything()) == (False, False)
    errors = [(s.name, s.attributes["error.type"]) for s in sdk.spans if not s.status.is_ok]
    assert errors == [("chat small", "unavailable"), ("execute_tool lookup", "crashed")]
    last = [span for span in sdk.spans if span.name == "chat small"][-1].attributes
    assert (last["gen_ai.provider.name"], last["gen_ai.usage.cache_read.input_tokens"]) == (
        "openai",
        20,
    )
    metrics = sdk.reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    points = {m.name.split(".")[2]: m.data.data_points for m in metrics if "gen_ai" in m.name}
    assert {p.attributes["gen_ai.token.type"]: p.sum for p in points["token"]} == {
        "input": 40,
        "output": 9,
    }
    assert sum(point.count for point in points["operation"]) == len(sdk.spans) == 6


def test_metrics_have_the_cost_the_depth_of_the_queue_and_the_oldest_request(sdk):
    paid, gated = tool(lambda: 1, name="paid", max_usd=2), tool(lambda: 1, name="a", approval=True)
    with Runtime(tracing=sdk.tracing(), namespace="acme") as rt:
        rt.call(paid)
        rt.call(gated)
        time.sleep(0.02)
        for _ in range(3):
            rt.submit(scripted(["Hi."]), "Go")
        metrics = sdk.reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    points = {each.name.removeprefix("exagent."): each.data.data_points for each in metrics}
    counts = [[p.value for p in points[name]] for name in ("cost", "queue.depth", "requests.open")]
    assert counts == [[2], [3], [1]]
    (age,) = points["requests.oldest_age"]
    assert age.value > 0
    assert "acme" in age.attributes.values()


def test_content_that_is_asked_for_passes_the_redactor(sdk, provider):
    tracing = sdk.tracing(content=True, redact=lambda text: text.replace("4111-", "#"))
    exagent.run(secretive(provider), "4111-prompt", tracing=tracing)
    found = sdk.everything()
    assert all(f"#{each}" in found for each in ("rules", "prompt", "text", "a", "result", "answer"))
    assert ("4111-" in found, KEY in found) == (False, False)


def test_a_redactor_that_fails_leaks_nothing_and_fails_no_run(sdk, provider, caplog):
    tracing = sdk.tracing(content=True, redact=int)
    assert exagent.run(secretive(provider), "4111-prompt", tracing=tracing).output == "4111-answer"
    assert ("4111-" in sdk.everything(), "4111-rules" in caplog.text) == (False, False)


def test_no_extra_is_imported_unless_it_is_used():
    code = (
        "import sys, exagent; from exagent.testing import ScriptedModel;"
        "exagent.run(exagent.Agent('a', ScriptedModel(['ok'])), 'Go').output;"
        "print(sys.modules.keys() & {'opentelemetry', 'openai', 'anthropic', 'mcp', 'httpx2'})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("streamed", [False, True])
def test_a_span_has_the_model_that_answered(provider, api, streamed):
    format, exporter, tracer = FORMATS[api], InMemorySpanExporter(), TracerProvider()
    tracer.add_span_processor(SimpleSpanProcessor(exporter))
    events, served = format.events(Say("Hi")), {"model": "small-001"}
    for event in events[:1] + events[-1:]:
        if isinstance(event, dict):
            (event.get("message") or event.get("response") or event).update(served)
    provider.replies.append(stream(events) if streamed else Raw(format.reply(Say("Hi")) | served))
    with Runtime(tracing=OpenTelemetry(tracer_provider=tracer)) as rt:
        rt.run(Agent("a", provider.model(api, stream=streamed)), "Go")
    chat = exporter.get_finished_spans()[0].attributes
    assert (chat["gen_ai.request.model"], chat["gen_ai.response.model"]) == ("small", "small-001")


def test_a_workflow_has_one_span_and_its_steps_are_below_it(sdk):
    @exagent.workflow
    async def fulfil(ctx: Context):
        await ctx.sleep(0)
        await ctx.run(tool(lambda: "paid", name="pay"))

    exagent.run(fulfil, None, tracing=sdk.tracing())
    assert sdk.paths() == ["invoke_workflow fulfil", "invoke_workflow fulfil > execute_tool pay"]
