import subprocess
import sys

PROGRAM = """
from gevent import monkey
monkey.patch_all()

import asyncio, gevent, gevent.event
import exagent
from exagent import Agent, Runtime, ToolCall
from exagent.testing import ScriptedModel

async def beside_a_loop():
    try:
        Runtime()
    except exagent.ExAgentError as error:
        print("gevent" in str(error))
asyncio.run(beside_a_loop())

arrived, all_here = [], gevent.event.Event()
def meet():
    arrived.append(1)
    if len(arrived) == 3:
        all_here.set()
    all_here.wait()

def serve(store):
    agent = Agent("a", ScriptedModel([ToolCall("meet"), "ok"]), tools=[meet])
    with Runtime(store) as rt:
        return rt.run(agent, "go").output

jobs = [gevent.spawn(serve, store) for store in (":memory:", "runs.db", "runs.db")]
print([job.get() for job in jobs], serve(":memory:"))
asyncio.run(asyncio.sleep(0))  # The shared loop has ended with its last runtime.
"""


def test_overlapping_runtimes_work_and_one_beside_another_loop_says_why_not(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True, timeout=100
    )
    assert (done.stdout, done.stderr) == ("True\n['ok', 'ok', 'ok'] ok\n", "")
