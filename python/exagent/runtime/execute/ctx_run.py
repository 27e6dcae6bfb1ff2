"""What `ctx.run`, `ctx.sleep`, `ctx.wait_for`, `ctx.now` and `ctx.uuid` do inside a run."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from contextvars import ContextVar
from itertools import count
from typing import Any
from uuid import UUID

from attrs import evolve
from rpds import HashTrieMap

from exagent._native import digest
from exagent.core import Attempt, CallTool, Child, Node
from exagent.core.rules.compatibility import check_output
from exagent.core.terminal import node_status
from exagent.core.types.work import ChildNotice
from exagent.definitions.agent import Agent
from exagent.definitions.catalog import declared_by
from exagent.definitions.context import NO_INPUT
from exagent.definitions.delegation import AgentOrFlow, Runnable
from exagent.definitions.flows import StepLike, as_runnable
from exagent.definitions.tree import definitions_in, identify
from exagent.definitions.typed_values import keep, restore
from exagent.runtime.execute.children import Children, OwnerLink, Redirected
from exagent.runtime.execute.namesakes import Namesakes
from exagent.runtime.execute.scopes import Scopes, scope_of
from exagent.runtime.execute.stand_in import StandIn
from exagent.runtime.execute.uncaught import NO_CAUSES, Causes, Failures
from exagent.values.errors import DefinitionError, RunError
from exagent.values.text import clip, name

LAST_AWAITED = ContextVar("last_awaited", default=("", ""))
"""The key of the call that a task works for, and the name of its latest child that is no read."""


class AttemptSteps:
    """The `Steps` of one attempt of a tool or a workflow."""

    def __init__(self, work: Attempt, task: asyncio.Task[Any], waits: "ChildWaits") -> None:
        self._work, self._task, self._waits = work, task, waits
        self.children: Children | None = None
        self._uses: Counter[str] = Counter()
        """How often it has asked for each child with no key of its own."""
        self._given_up: dict[str, list[str]] = {}
        """For each such child: the keys under which it was asked for, and then not awaited."""
        self._uuids, self._failures, self._namesakes = count(), Failures(task), Namesakes()

    async def run(self, child: StepLike, input: object, key: str | None) -> Any:
        runnable = as_runnable(child)
        if input is NO_INPUT:
            input = None if isinstance(runnable, AgentOrFlow) else {}
        node = await self.node(runnable, input, key)
        if node.status != "succeeded":
            raise self.error_for(node)
        if isinstance(runnable, Agent) and node.kind == "agent":
            last = next((each for each in runnable.team if each.name == node.holder), runnable)
            check_output(self._waits.owner.state(), node, last.policy)
            if last.typed:
                return last.typed.load(node.output, node.recipe, node.output_types)

        def declared(name: str) -> Any:
            below = definitions_in(runnable).values()
            return declared_by(below, name) or self._waits.scopes.catalog.declared(name)

        return restore(node.output, node.output_types, declared)

    async def node(
        self, runnable: Runnable, input: object, key: str | None, *, by_model: bool = False
    ) -> Node:
        children, definition, stored = self._children("run"), identify(runnable), keep(input)
        same = digest([definition, stored.json])[:8] if key is None else ""
        is_read = not isinstance(runnable, AgentOrFlow) and runnable.policy.effect == "read"
        if not is_read:
            self._failures.note_write()
            if same and not by_model:
                self._namesakes.check(same, runnable)
            LAST_AWAITED.set((self._work.key, definition[1]))
        key = self._key_for(same) if same else name("The key", str(key))
        while True:
            scope = scope_of(self._work.job, key)
            child = Child(key, definition, scope, stored.json, stored.types, by_model)
            try:
                return await children.ended(child, runnable)
            except Redirected as redirect:
                key = key if redirect.args[0] in children.asked else redirect.args[0]
            except asyncio.CancelledError:
                if same:
                    self._given_up.setdefault(same, []).append(key)
                raise

    async def wait(self, signal: str | None, milliseconds: int | None) -> Any:
        children = self._children("wait_for" if signal else "sleep")
        label, (call, last) = signal or "sleep", LAST_AWAITED.get()
        LAST_AWAITED.set((self._work.key, label))
        after = last if call == self._work.key else None
        input = {"signal": signal, "ms": milliseconds, "after": after}
        is_short = milliseconds is not None and milliseconds < self._waits.lease_ms
        child, node = Child("", ("wait", label), "", input, in_place=is_short), None
        # One that an earlier attempt gave up, and that this one does not, is replaced.
        while node is None or node.reason == "cancelled":
            try:
                node = await children.ended(evolve(child, key=self.numbered(label)), None)
            except Redirected:
                node = None
        if node.status != "succeeded":
            raise self._failures.noted(node.id, TimeoutError(node.detail))
        return restore(node.output, node.output_types, self._waits.scopes.catalog.declared, "plain")

    def numbered(self, label: str) -> str:
        self._uses[label := f"{clip(label, 200)}#"] += 1
        return f"{label}{self._uses[label]}"

    def error_for(self, node: Node) -> Exception:
        status = node_status(self._waits.owner.state(), node)
        message = f"{node.label} failed ({node.reason}): {node.detail}"
        error = RunError(message, status=status, reason=node.reason, detail=node.detail)
        return self._failures.noted(node.id, error)

    def now(self) -> int:
        if stand_in := self._waits.stand_in:
            told = self.children.order.told if self.children else 0
            if then := stand_in.now(self._work, self._waits.owner.state(), told):
                return then
        if self.children:
            return self.children.order.now
        return self._waits.owner.state().parent_job(self._work.job).began_at

    def clock(self) -> int:
        return self._waits.owner.time().wall

    def uuid(self) -> UUID:
        return UUID(digest([self._work.key, next(self._uuids)])[:32], version=4)

    def causes_of(self, error: BaseException) -> Causes:
        found = self._failures.behind(error)
        return Causes(found, self.children.order.told if found and self.children else None)

    def _children(self, method: str) -> Children:
        if isinstance(self._work, CallTool) and self._work.effect == "write":
            raise DefinitionError(
                f"{self._work.call.name} cannot use ctx.{method}: it may be entered again after it "
                "has waited, so it must be a read, idempotent or a workflow."
            )
        self._failures.note_call()
        if self.children is None:
            self.children = Children(self._work, self._task, self._waits.owner, self._waits.scopes)
            if self._waits.is_closed:
                self.children.lose_owner()
        return self.children

    def _key_for(self, child: str) -> str:
        """Asking again for the same thing runs it again, unless a wait for it was given up."""
        if keys := self._given_up.get(child):
            return keys.pop(0)
        self._uses[child] += 1
        return child if self._uses[child] == 1 else f"{child}#{self._uses[child]}"


class ChildWaits:
    """The attempts of one run that have used their `ctx` for any of this."""

    owner: OwnerLink

    def __init__(self, scopes: Scopes, lease_ms: int, stand_in: StandIn | None) -> None:
        self.stand_in = stand_in
        self.scopes, self.lease_ms, self.is_closed = scopes, lease_ms, False
        self._attempts: dict[tuple[int, int], AttemptSteps] = {}

    @property
    def owes_an_answer(self) -> bool:
        return any(each.children and each.children.must_answer for each in self._attempts.values())

    def steps_of(self, work: Attempt, task: asyncio.Task[Any]) -> AttemptSteps:
        if (key := (work.job, work.attempt)) not in self._attempts:
            self._attempts[key] = AttemptSteps(work, task, self)
        return self._attempts[key]

    def notify(self, notice: ChildNotice) -> None:
        if children := self._children_of(notice):
            children.notify(notice)

    def asked_by(self, work: Attempt) -> Mapping[str, Child]:
        return children.asked if (children := self._children_of(work)) else HashTrieMap()

    def causes_of(self, work: Attempt, error: BaseException) -> Causes:
        steps = self._attempts.get((work.job, work.attempt))
        return steps.causes_of(error) if steps else NO_CAUSES

    def was_suspended(self, work: Attempt) -> bool:
        return (children := self._children_of(work)) is not None and children.is_suspended

    def seconds_waited(self, work: Attempt) -> float:
        """The time that the attempt has waited for children, which its timeout leaves out."""
        return children.seconds_waited if (children := self._children_of(work)) else 0

    def forget(self, work: Attempt, *, has_succeeded: bool) -> None:
        steps = self._attempts.pop((work.job, work.attempt), None)
        if steps and steps.children:
            steps.children.finish(has_succeeded=has_succeeded)

    def close(self) -> None:
        """The owner has left. A tool that is at work goes on until it next asks for a child."""
        self.is_closed = True
        for steps in self._attempts.values():
            if steps.children:
                steps.children.lose_owner()

    def _children_of(self, attempt: Attempt | ChildNotice) -> Children | None:
        steps = self._attempts.get((attempt.job, attempt.attempt))
        return steps.children if steps else None
