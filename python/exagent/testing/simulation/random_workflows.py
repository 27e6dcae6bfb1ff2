"""The workflows of random trees: ones that wait and race, and ones that run a model's loop."""

import asyncio
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from exagent.adapters import ModelInfo, ModelSteps, StepOptions, ToolStep
from exagent.definitions.context import Context, current_context
from exagent.definitions.workflows import Workflow
from exagent.models.prices import Price
from exagent.runtime.host.machine import CURRENT_HOST
from exagent.testing.simulation.bank import SETTLE, TIMEOUT
from exagent.testing.simulation.bank_world import SIGNAL
from exagent.testing.simulation.process import LEASE, Process
from exagent.testing.simulation.random_agents import TOOLS
from exagent.values.budget import Budget, Usage
from exagent.values.messages import ModelRequest, ModelResponse
from exagent.values.normalise import Json

if TYPE_CHECKING:
    from exagent.testing.simulation.random_trees import TreeWorld


def waiting(
    world: "TreeWorld", name: str, children: Sequence[Any], pick: int, budget: Budget | None
) -> Workflow:
    """Each child has a chain of its own, in which it runs after a wait or races one."""

    async def wait(ctx: Context[Process], number: int) -> None:
        length = [1, 2 * LEASE, None][number % 3]
        with suppress(TimeoutError):
            await (
                ctx.sleep(length) if length and number % 2 else ctx.wait_for(SIGNAL, timeout=length)
            )

    async def chain(ctx: Context[Process], child: Any, number: int, stamp: int) -> None:
        if (
            pick > 8 and stamp % 2
        ):  # Other entries have no sleep here, so their waits are displaced.
            await ctx.sleep(0)
        winner = await _first(wait(ctx, number), wait(ctx, number + 1)) if pick % 2 else 0
        if pick % 4 == 0:
            await wait(ctx, number)
        seen = [winner, str(ctx.now()), str(ctx.uuid())]
        if not world.state.retries and pick < 9:  # A retry may replace an end.
            first = world.seen.setdefault((ctx.idempotency_key, number), seen)
            world.witness.require(seen == first, "same-winner: an entry has seen another past")
        await ctx.run(child, f"go {number} {winner} {stamp}")

    async def function(ctx: Context[Process], input: object) -> str:
        world.starts.invoked(ctx)
        stamp = world.stamp(changes=pick > 8)
        await asyncio.gather(
            *(chain(ctx, each, pick + n, stamp) for n, each in enumerate(children))
        )
        return world.bank.value()

    return Workflow(function, name=name, budget=budget, version=0)


def looping(world: "TreeWorld", name: str, version: int, budget: Budget | None) -> Workflow:
    """The plan's script, under a loop that is not an agent's."""
    steps = {tool: _step(world, tool, version) for tool in TOOLS}

    async def send(request: ModelRequest) -> ModelResponse:
        world.starts.model_invoked(cast(Process, CURRENT_HOST.get()), request)
        return ModelResponse(usage=Usage(input_tokens=request.input_bound // 2, output_tokens=10))

    async def call(step: ToolStep, args: Json) -> object:
        is_gated = step.options.get("approval")
        facts = {"contract": step.policy.contract, "args": {"cents": 5} | args} if is_gated else {}
        return await world.bank.attempt(current_context(), step.policy.effect, **facts)

    async def function(ctx: Context[Process], input: object) -> str:
        world.starts.invoked(ctx)
        requests, account = ModelSteps(ctx), world.funds.of_model
        model = ModelInfo("model", Price(1, 100), overhead_tokens=0, account=account)
        for number, response in enumerate(world.plan.script):
            await requests.request(name, model, ["go"] * (number + 1), send)
            made = [(steps[c.name], c.args) for c in response if c.name in steps and c.args != "{"]
            await asyncio.gather(
                *(step.call(ctx, partial(call, step), args) for step, args in made)
            )
        return world.bank.value()

    return Workflow(function, name=name, budget=budget, version=0)


def _step(world: "TreeWorld", name: str, version: int) -> ToolStep:
    async def find(ctx: Context[Process]) -> Any:
        return await world.bank.reconcile(ctx)

    own = {key: value for key, value in TOOLS[name].items() if key not in ("reconciled", "is_sync")}
    own |= {"reconcile": find, "settle": SETTLE} if "reconciled" in TOOLS[name] else {}
    options = cast(StepOptions, own | {"timeout": TIMEOUT, "version": version})
    return ToolStep(name, schema={"properties": {"cents": {"default": 5}}}, **options)


async def _first(*awaitables: Awaitable[None]) -> int:
    tasks = [*map(asyncio.ensure_future, awaitables)]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    return min(map(tasks.index, done))
