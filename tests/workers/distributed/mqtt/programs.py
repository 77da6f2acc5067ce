"""`scaffolding` commands as processes, and a broker's traffic from outside."""

import asyncio
import os
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from tests.support import until

CODE = Path(__file__).with_name("member_code.py")
WORKER, REWARD = f"{CODE}:worker", f"{CODE}:length"
PATIENT = 120  # In seconds. No wait this long runs out by chance, even on a loaded machine.


class Program:
    def __init__(self, folder, number, arguments, env):
        self._out, self._err = folder / f"{number}.out", folder / f"{number}.err"
        with self._out.open("w") as out, self._err.open("w") as err:
            command = [sys.executable, "-m", "scaffolding", *map(str, arguments)]
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            self.process = subprocess.Popen(command, cwd=folder, env=env, **streams)
        self.pid, self.signal = self.process.pid, self.process.send_signal

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    async def says(self, text):
        async with asyncio.timeout(300):  # it may be loading a model
            while text not in self.out + self.err and self.process.poll() is None:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        assert text in self.out + self.err, self.err
        return self

    async def status(self):
        await until(lambda: self.process.poll() is not None)
        return self.process.returncode

    def served(self, names):
        return any(f"(pid {self.pid})" in name for name in names)


def served_here(names):
    """Whether any of these members' names is that of a member in the test's own process."""
    return any(f"(pid {os.getpid()})" in name for name in names)


@asynccontextmanager
async def outsider(broker):
    """A plain MQTT client."""
    import aiomqtt

    async with aiomqtt.Client("127.0.0.1", broker.port, protocol=aiomqtt.ProtocolVersion.V5) as client:
        yield client
