"""A tool keeps its safeguards when it is wrapped, and no other code gets round them."""

import asyncio
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from exagent import Budget, Context, DefinitionError, Done, Hooks, Runtime, ToolCall, tool
from tests.support import scripted


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


WRAPPERS = {
    "a decorator": logged,
    "two decorators": lambda inner: logged(logged(inner)),
    "another name": lambda inner: tool(inner, name="other"),
    "another option": lambda inner: tool(inner, timeout=5),
    "a partial by name": lambda inner: functools.partial(inner, account="a"),
    "a partial by position": lambda inner: functools.partial(inner, "a"),
}


@pytest.fixture
def rt():
    with Runtime() as runtime:
        yield runtime


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_wrapper_keeps_the_approval_the_cost_and_a_reconciler_that_comes_later(rt, wrap):
    paid = []

    @tool(approval=lambda account, cents: cents > 10, max_usd=2)
    def pay(account: str = "a", cents: int = 0):
        paid.append(cents)
        raise OSError

    wrapped = WRAPPERS[wrap](pay)
    pay.reconcile(lambda cents: Done(cents))
    run = rt.call(wrapped, {"cents": 40}, budget=Budget(usd=1))
    assert (run.reason, paid) == ("approval", [])
    rt.approve(run.pending[0].id, by="ops")
    assert (rt.resume(run.id).reason, paid) == ("cost_budget", [])
    rt.extend(run.id, Budget(usd=2), by="ops")
    assert (rt.resume(run.id).output, paid) == (40, [40])


def test_a_wrapper_keeps_the_name_and_effect_and_may_be_given_a_reconciler():
    look = tool(lambda: 1, name="look", effect="read")
    assert scripted([], logged(look)).policy.tools["look"].effect == "read"
    pay = logged(tool(lambda: 1, name="pay"))
    pay.reconcile(settle=3)(lambda: Done())
    assert scripted([], pay).policy.tools["pay"].settle_ms == 3000


def test_an_override_keeps_the_approval_and_may_call_what_it_overrides(rt):
    class Till:
        @tool(approval=True)
        def pay(self):
            return "paid"

    class Bare(Till):
        def pay(self):
            return super().pay()

    class Declared(Till):
        @tool(approval=True)
        def pay(self):
            return super().pay()

    class Quick(Till):
        @tool(timeout=5)
        def pay(self):
            return "paid"

    for pay in (Bare().pay, Declared().pay, Quick().pay, functools.partial(Bare().pay)):
        run = rt.call(pay)
        rt.approve(run.pending[0].id, by="ops")
        assert rt.resume(run.id).output == "paid"


@pytest.mark.parametrize(
    ("options", "effect", "why"),
    [
        ({"approval": True}, "write", "needs approval"),
        ({"approval": lambda: False}, "write", "needs approval"),
        ({"max_usd": 1, "effect": "read"}, "write", "costs money"),
        ({}, "read", "is no read"),
        ({"name": "forbidden"}, "write", "is restricted"),
        ({}, "write", None),
        ({"effect": "read"}, "read", None),
    ],
)
def test_inside_a_run_only_a_harmless_tool_may_be_called_directly(rt, options, effect, why):
    called = []
    inner = tool(lambda: called.append(1), **{"name": "inner", **options})
    outer = tool(lambda: inner(), name="outer", effect=effect, retries=0)
    agent = scripted([ToolCall("outer"), "ok"], outer, permissions={"forb*": "deny if present"})
    run = rt.run(agent, "Go")
    assert (called, why in run.detail) == ([], True) if why else called == [1]
    inner()
    assert len(called) == 1 + (not why)


def test_a_hook_and_a_thread_without_the_context_may_not_call_a_gated_tool(rt):
    paid = []
    pay = tool(lambda: paid.append(1), name="pay", approval=True)

    def in_a_pool():
        with ThreadPoolExecutor() as pool:
            pool.submit(pay).result()

    async def in_an_executor():
        await asyncio.get_running_loop().run_in_executor(None, pay)

    class Till:
        @tool(approval=True)
        def pay(self):
            paid.append(1)

    async def through_deps(ctx: Context):
        await asyncio.get_running_loop().run_in_executor(None, lambda: ctx.deps.pay())

    with Runtime(deps=Till()) as other:
        runs = [rt.call(in_a_pool), rt.call(in_an_executor), other.call(through_deps)]
    runs.append(rt.run(scripted(["ok"], hooks=Hooks(before_model=lambda: pay())), "Go"))
    runs.append(rt.run(scripted(["ok"], hooks=Hooks(before_model=in_a_pool)), "Go"))
    runs.append(rt.run(scripted(["ok"], verify=lambda: in_a_pool() or True), "Go"))
    assert (["ctx.run(pay" in run.detail for run in runs], paid) == ([True] * 6, [])


def test_another_thread_may_call_a_tool_as_a_function_while_a_run_goes_on(rt):
    pay = tool(lambda: 7, name="pay", approval=True)
    inside, go_on = threading.Semaphore(0), threading.Semaphore(0)

    def wait(ctx: Context):
        inside.release()
        go_on.acquire()
        return repr(pay)

    with ThreadPoolExecutor() as pool:
        running = pool.submit(rt.call, wait)
        inside.acquire()
        try:
            assert pool.submit(lambda: pay()).result() == 7
        finally:
            go_on.release()
    assert running.result().status == "succeeded"


def test_a_delegation_cannot_be_wrapped():
    with pytest.raises(DefinitionError, match="as_tool"):
        tool(scripted([]).as_tool(), name="other")
