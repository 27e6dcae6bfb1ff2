"""Accounts and `on_attention` when real processes are killed."""

from exagent import Budget
from tests.support import until

CALL = "rt.call(agent, id={!r}, accounts=['acme'])"
PAYING = """
from exagent.runtime.accounts import treasury

@tool(max_usd=2)
def agent(ctx: Context):
    log(ctx.run_id)
    if ctx.run_id == "in a call":
        die()
    if ctx.run_id == "after its stop":
        treasury.Treasury.settle = lambda *_: die()
"""


def test_the_grant_of_a_process_that_died_after_its_runs_stop_comes_back(shared_app):
    app, rt = shared_app, shared_app.operator
    app.deploy(PAYING)
    rt.set_account("acme", Budget(usd=100), by="ops")
    assert app.run(CALL.format("after its stop")) == "killed"
    assert (rt.account("acme").spent.usd, rt.account("acme").reserved.usd) == (2, 0)
    rt.set_account("acme", Budget(usd=4), by="ops")
    assert [app.run(CALL.format(id)) for id in "ab"] == ["succeeded", "exhausted"]
    assert app.ledger == ["after its stop", "a"]


def test_such_a_grant_is_settled_before_its_run_is_pruned(shared_app):
    app, rt = shared_app, shared_app.operator
    app.deploy(PAYING)
    rt.set_account("acme", Budget(usd=100), by="ops")
    app.run(CALL.format("after its stop"))
    assert (rt.prune("after its stop"), rt.account("acme").spent.usd) == (["after its stop"], 2)


def test_the_grant_of_a_dead_owner_stays_reserved_until_its_run_is_taken_over(shared_app):
    app, rt = shared_app, shared_app.operator
    app.deploy(PAYING)
    rt.set_account("acme", Budget(usd=100), by="ops")
    assert app.run(CALL.format("in a call"), lease=1) == "killed"
    assert rt.set_account("acme", Budget(usd=5), by="ops").reserved.usd > 5
    assert app.run(CALL.format("other")) == "exhausted"
    assert app.run("rt.resume('in a call', wait=True)") == "uncertain"
    assert (rt.account("acme").spent.usd, rt.account("acme").reserved.usd) == (2, 0)
    assert (app.run(CALL.format("other")), app.ledger) == ("succeeded", ["in a call", "other"])


def test_on_attention_is_called_by_another_process_if_the_first_dies_in_it(shared_app):
    app = shared_app
    app.deploy(f"""
        agent = tool(lambda: "paid", name="pay", approval=True)

        def tell(item):
            die_once()
            log(item.run_id)

        def told(action):
            with Runtime({str(app.db)!r}, agents=[agent], lease=1, on_attention=tell) as rt:
                return action(rt)
    """)
    assert (app.run("told(lambda rt: rt.call(agent, id='r'))"), app.ledger) == ("killed", [])
    until(lambda: app.run("told(lambda rt: rt.work(until_idle=True))") and app.ledger)
    app.run("told(lambda rt: rt.work(until_idle=True))")
    assert app.ledger == ["r"]
