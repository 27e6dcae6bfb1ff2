"""OpenTelemetry spans and metrics, by the GenAI conventions. The application owns the SDK."""

import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial, wraps
from typing import ParamSpec

from exagent.core import (
    ROOT,
    Amount,
    Asked,
    Attempt,
    CallModel,
    CallReconciler,
    CallTool,
    Computation,
    EffectWork,
    Event,
    Finished,
    Job,
    Node,
    NotFoundDone,
    Refused,
    Responded,
    Result,
    Returned,
    State,
    Suspended,
    ToolJob,
)
from exagent.core.types.events import Failed, Succeeded
from exagent.core.types.results import SUCCESSES
from exagent.definitions.catalog import Catalog
from exagent.definitions.tree import identify
from exagent.journal.store import Key
from exagent.runtime.execute.effects import model_of, request_of
from exagent.runtime.execute.env import WorkResult
from exagent.values.errors import DefinitionError
from exagent.values.fleet import Backlog
from exagent.values.messages import Message, ModelResponse, ToolResult
from exagent.values.money import from_pico
from exagent.values.normalise import Json, as_text, text_of

try:
    from opentelemetry import metrics, trace
    from opentelemetry.context import Context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ImportError:
    raise DefinitionError(
        "Tracing needs opentelemetry-api: install exagent with its extra `otel`."
    ) from None

P = ParamSpec("P")

SECONDS = [0.01 * 2**power for power in range(14)]
TOKENS = [4**power for power in range(14)]
GAUGES = (
    ("exagent.queue.depth", "{run}", "ready", "The runs and conversations that wait for a worker."),
    ("exagent.requests.open", "{request}", "requests", "The requests that wait for a person."),
    (
        "exagent.requests.oldest_age",
        "s",
        "oldest_request_seconds",
        "The age of the oldest of those.",
    ),
)
W3C = TraceContextTextMapPropagator()

logger = logging.getLogger("exagent")


class OpenTelemetry:
    """Give it to a runtime as `tracing`. With no providers, it uses the global ones.

    With `content`, spans carry messages, arguments and results, each after `redact(text)`.
    """

    def __init__(
        self,
        *,
        content: bool = False,
        redact: Callable[[str], str] = str,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
    ) -> None:
        self.redact = redact if content else None
        self.tracer = trace.get_tracer("exagent", tracer_provider=tracer_provider)
        meter = metrics.get_meter("exagent", meter_provider=meter_provider)
        self.duration = meter.create_histogram(
            "gen_ai.client.operation.duration", "s", explicit_bucket_boundaries_advisory=SECONDS
        )
        self.tokens = meter.create_histogram(
            "gen_ai.client.token.usage", "{token}", explicit_bucket_boundaries_advisory=TOKENS
        )

        self.cost = meter.create_counter("exagent.cost", "USD", "What runs have been charged.")
        self._backlogs: list[Callable[[], list[Backlog]]] = []
        for name, unit, field, about in GAUGES:
            meter.create_observable_gauge(name, [partial(self._read, field)], unit, about)

    def observe(self, backlog: Callable[[], list[Backlog]]) -> Callable[[], None]:
        self._backlogs.append(backlog)
        return partial(self._backlogs.remove, backlog)

    def _read(self, field: str, _: object) -> Iterator[metrics.Observation]:
        for backlog in list(self._backlogs):
            for each in backlog():
                yield metrics.Observation(
                    getattr(each, field), {"exagent.namespace": each.namespace}
                )

    def begin(self, key: Key, catalog: Catalog, parent: str | None) -> "RunTrace":
        return RunTrace(self, key, catalog, parent)

    def current(self) -> str | None:
        return _traceparent(None)


def _harmless(method: Callable[P, None]) -> Callable[P, None]:
    @wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            method(*args, **kwargs)
        except Exception as error:  # Only its type: a redactor's message may quote the content.
            logger.warning("A span is incomplete, after a %s.", type(error).__name__)

    return call


class RunTrace:
    """Each owner has a span for every node that it works on, below the first owner's root."""

    def __init__(self, otel: OpenTelemetry, key: Key, catalog: Catalog, parent: str | None) -> None:
        self._otel, self._catalog = otel, catalog
        self._namespace, self._run_id = key
        self._state = State()
        self._calls: dict[int, trace.Span] = {}
        """The spans of the calls that can have children."""
        caller = trace.get_current_span().get_span_context()
        context = W3C.extract({"traceparent": parent}) if parent else None
        links = [trace.Link(caller)] if parent and caller.is_valid else []
        kind, name = identify(catalog.root) if catalog.root else ("flow", "cancel")
        self._nodes = {ROOT: self._start_node(kind, name, context, links)}

    @property
    def parent(self) -> str | None:
        return _traceparent(trace.set_span_in_context(self._nodes[ROOT][0]))

    @_harmless
    def committed(self, before: State, events: Sequence[Event], after: State) -> None:
        self._state = after
        for (day, model), amount in after.charges.items():
            if cost := amount.picodollars - before.charges.get((day, model), Amount()).picodollars:
                labels = {
                    "exagent.namespace": self._namespace,
                    "gen_ai.agent.name": after.root.name,
                }
                labels |= {"gen_ai.request.model": model} if model else {}
                self._otel.cost.add(float(from_pico(cost)), labels)
        for event in events:
            if isinstance(event, Succeeded | Failed) and event.node != ROOT:
                node = after.nodes[event.node]
                self._end_node(node, node.status, node.reason)

    async def follow(
        self, work: EffectWork | Computation, answer: Awaitable[WorkResult]
    ) -> WorkResult:
        state = self._state
        if not isinstance(work, Attempt) or work.definition[0] == "workflow":
            node = state.jobs[work.job].node if isinstance(work, Attempt) else work.node
            with _current(self._node_span(state.nodes[node])):
                return await answer
        job, started = state.jobs[work.job], time.perf_counter()
        name, labels = self._labels(work)
        parent = trace.set_span_in_context(self._node_span(state.nodes[job.node]))
        kind = trace.SpanKind.CLIENT if isinstance(work, CallModel) else trace.SpanKind.INTERNAL
        about: dict[str, Json] = {"exagent.run.id": self._run_id, "exagent.attempt": work.attempt}
        self._calls[job.id] = span = self._otel.tracer.start_span(
            name, parent, kind, labels | about
        )
        try:
            with _current(span):
                finished = await answer
            if isinstance(finished, Finished):
                self._measure(span, labels, finished, time.perf_counter() - started)
                self._describe(span, work, finished.result)
            return finished
        finally:
            self._calls.pop(job.id, None)
            span.end()

    @_harmless
    def end(self, state: State, error: BaseException | None) -> None:
        if not self._state.lifetime:  # It never came to own the run.
            return
        for id in sorted(self._nodes, reverse=True):
            reason = type(error).__name__ if error else state.reason
            self._end_node(state.nodes[id], "interrupted" if error else state.status, reason)

    def _start_node(
        self, kind: str, name: str, parent: Context | None, links: Sequence[trace.Link] = ()
    ) -> tuple[trace.Span, dict[str, Json], float]:
        what = "agent" if kind == "agent" else "workflow"
        labels = {"gen_ai.operation.name": f"invoke_{what}", f"gen_ai.{what}.name": name}
        attributes = labels | {"exagent.run.id": self._run_id}
        span = self._otel.tracer.start_span(
            f"invoke_{what} {name}", parent, attributes=attributes, links=links
        )
        return span, labels, time.perf_counter()

    def _node_span(self, node: Node) -> trace.Span:
        """A tool that is a step of a flow has only the spans of its attempts."""
        if node.parent is not None and node.id not in self._nodes:
            above, job = self._node_span(self._state.nodes[node.parent]), self._job_of(node)
            if isinstance(job, ToolJob) and node.key is None:  # A delegation has no attempt.
                name, labels = _tool_labels(job.call.name)
                labels["gen_ai.tool.call.id"] = job.call.id
                parent = trace.set_span_in_context(above)
                self._calls[job.id] = self._otel.tracer.start_span(name, parent, attributes=labels)
            above = self._calls.get(job.id, above) if job else above
            if node.kind == "tool":
                return above
            parent = trace.set_span_in_context(above)
            self._nodes[node.id] = self._start_node(node.kind, node.name, parent)
        return self._nodes[node.id][0]

    def _job_of(self, node: Node) -> Job | None:
        return None if node.job is None else self._state.jobs.get(node.job)

    def _end_node(self, node: Node, status: str, reason: str | None) -> None:
        if node.id not in self._nodes:
            return
        span, labels, started = self._nodes.pop(node.id)
        span.set_attributes({"exagent.status": status, "exagent.reason": reason or ""})
        spans = [span]
        if node.key is None and node.job in self._calls:
            spans.append(self._calls.pop(node.job))
        if status in ("failed", "interrupted"):
            labels = labels | {"error.type": reason or status}
        self._otel.duration.record(time.perf_counter() - started, labels)
        for each in spans:
            _mark(each, labels.get("error.type"))
            each.end()

    def _labels(self, work: EffectWork) -> tuple[str, dict[str, Json]]:
        """The span's name, and the attributes that its metrics have too."""
        if isinstance(work, CallModel):
            model = model_of(work, self._catalog)
            return f"chat {model.name}", {
                "gen_ai.operation.name": "chat",
                "gen_ai.provider.name": model.provider,
                "gen_ai.request.model": model.name,
            }
        if isinstance(work, CallTool):
            return _tool_labels(work.call.name)
        if isinstance(work, CallReconciler):
            return f"reconcile {work.call.name}", {"gen_ai.operation.name": "reconcile"}
        return f"guard {work.guard}" if work.guard else "verify", {
            "gen_ai.operation.name": "verify"
        }

    @_harmless
    def _measure(
        self, span: trace.Span, labels: dict[str, Json], finished: Finished, seconds: float
    ) -> None:
        _mark(span, error := _error_type(finished.result))
        if finished.model:
            labels = labels | {"gen_ai.response.model": finished.model}
            span.set_attributes(labels)
        self._otel.duration.record(seconds, labels | ({"error.type": error} if error else {}))
        if (used := finished.used) and used.steps:
            span.set_attributes(_usage(used))
            for kind, count in (("input", used.input_tokens), ("output", used.output_tokens)):
                self._otel.tokens.record(count, labels | {"gen_ai.token.type": kind})

    @_harmless
    def _describe(self, span: trace.Span, work: EffectWork, result: Result) -> None:
        if isinstance(work, CallTool):
            span.set_attribute("gen_ai.tool.call.id", work.call.id)
        if isinstance(result, Responded):
            reason = "tool_calls" if result.response.calls else result.response.finish
            span.set_attribute("gen_ai.response.finish_reasons", [reason])
        if (redact := self._otel.redact) is None or not span.is_recording():
            return
        if isinstance(work, CallModel):
            system = [
                {"type": "text", "content": redact(request_of(work, self._catalog).instructions)}
            ]
            span.set_attribute("gen_ai.system_instructions", as_text(system))
            inputs = [_message(each, redact) for each in work.messages]
            span.set_attribute("gen_ai.input.messages", as_text(inputs))
            if isinstance(result, Responded):
                output = _message(result.response, redact) | {"finish_reason": reason}
                span.set_attribute("gen_ai.output.messages", as_text([output]))
        elif isinstance(work, CallTool):
            span.set_attribute("gen_ai.tool.call.arguments", redact(text_of(work.args)))
            if isinstance(result, Returned):
                span.set_attribute("gen_ai.tool.call.result", redact(text_of(result.value)))


def _current(span: trace.Span) -> AbstractContextManager[trace.Span]:
    return trace.use_span(span, record_exception=False, set_status_on_exception=False)


def _traceparent(context: Context | None) -> str | None:
    carrier: dict[str, str] = {}
    W3C.inject(carrier, context)
    return carrier.get("traceparent")


def _tool_labels(name: str) -> tuple[str, dict[str, Json]]:
    labels = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
    return f"execute_tool {name}", labels


def _error_type(result: Result) -> str | None:
    """Never the message, which may quote content."""
    if isinstance(result, (*SUCCESSES, Asked, Suspended, NotFoundDone)):
        return None
    return result.why if isinstance(result, Refused) else type(result).__name__.lower()


def _mark(span: trace.Span, error_type: str | None) -> None:
    if error_type:
        span.set_attribute("error.type", error_type)
        span.set_status(trace.StatusCode.ERROR)


def _usage(used: Amount) -> dict[str, Json]:
    cost = {} if used.unpriced else {"exagent.usage.usd": float(from_pico(used.picodollars))}
    return cost | {
        "gen_ai.usage.input_tokens": used.input_tokens,
        "gen_ai.usage.output_tokens": used.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": used.cached_tokens,
        "gen_ai.usage.cache_creation.input_tokens": used.cache_write_tokens,
    }


def _message(message: Message, redact: Callable[[str], str]) -> dict[str, Json]:
    if isinstance(message, ToolResult):
        part = {
            "type": "tool_call_response",
            "id": message.call_id,
            "response": redact(message.text),
        }
        return {"role": "tool", "parts": [part]}
    parts = [{"type": "text", "content": redact(message.text)}] if message.content else []
    for call in message.calls if isinstance(message, ModelResponse) else ():
        arguments = redact(as_text(call.args))
        parts.append(
            {"type": "tool_call", "id": call.id, "name": call.name, "arguments": arguments}
        )
    return {"role": message.role, "parts": parts}
