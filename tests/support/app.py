"""An application in real processes, which a test deploys, starts, kills and operates."""

import signal
import subprocess
import sys
import textwrap
from pathlib import Path

from exagent import Runtime
from exagent.runtime.storage.open import open_store
from tests.support import until

RUN = "rt.run(agent, 'go', id='r')"
RESUME = "rt.resume('r')"


class Process(subprocess.Popen):
    def result(self):
        """The run's status, the name of the error, or "killed"."""
        out, err = self.communicate(timeout=120)
        if self.returncode == -signal.SIGKILL:
            return "killed"
        assert self.returncode == 0, err
        return out.strip()


class App:
    def __init__(self, folder, db=None):
        self.folder, self.db = folder, db or folder / "runs.db"
        self.store = open_store(self.db)
        self.operator = Runtime(self.store)
        self._processes = []

    def deploy(self, source):
        """The source defines `agent`, and may use the names in `child.py` and in `exagent`."""
        (self.folder / "app.py").write_text(textwrap.dedent(source))

    def start(self, expression=RUN, lease=30, db=None):
        child = Path(__file__).with_name("child.py")
        command = [sys.executable, child, expression, str(lease), db or self.db]
        pipe = subprocess.PIPE
        self._processes.append(
            Process(command, cwd=self.folder, stdout=pipe, stderr=pipe, text=True)
        )
        return self._processes[-1]

    def run(self, expression=RUN, lease=30):
        return self.start(expression, lease).result()

    def resume(self):
        return self.run(RESUME)

    def get(self):
        return self.operator.get("r")

    def request(self):
        (request,) = self.operator.pending()
        return request

    def signal(self, name):
        (self.folder / name).touch()

    def wait_for(self, name):
        until((self.folder / name).exists)

    @property
    def ledger(self):
        path = self.folder / "ledger"
        return path.read_text().splitlines() if path.exists() else []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            with process:
                pass
        self.operator.close()
        self.store.close()
