"""What the code of an `App` can use. It runs in a child process, in the app's folder."""

import os
import signal
import sys
import time
from pathlib import Path

import exagent
from exagent import testing


def log(line):
    """An effect in the outside world."""
    with open("ledger", "a") as ledger:
        ledger.write(f"{line}\n")


def ledger():
    return Path("ledger").read_text().splitlines() if Path("ledger").exists() else []


def first_time(name):
    try:
        Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_once(name="died"):
    if first_time(name):
        die()


def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.005)


def main(expression, lease, db):
    names = {"__name__": "app", **globals()}
    names |= {name: getattr(exagent, name) for name in exagent.__all__}
    names |= {"ScriptedModel": testing.ScriptedModel, "FunctionModel": testing.FunctionModel}
    exec(compile(Path("app.py").read_text(), str(Path("app.py").resolve()), "exec"), names)
    with exagent.Runtime(db, agents=[names["agent"]], lease=float(lease)) as rt:
        try:
            result = eval(expression, names | {"rt": rt})
        except exagent.ExAgentError as error:
            result = type(error).__name__
    print(getattr(result, "status", result))


if __name__ == "__main__":
    main(*sys.argv[1:])
