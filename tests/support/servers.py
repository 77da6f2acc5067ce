"""Real servers as child processes, each on a free loopback port."""

import os
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tests.support import ROOT

INSTALLED = ROOT / ".servers"  # `make servers` installs other projects' programs here.

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    log: Path

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def output(self):
        return self.log.read_text(errors="replace")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(*command, health="/health", env=None, seconds=240):
    """Run `command`, with "{port}" filled in, and yield a `Server` once GET `health` succeeds.

    `env` adds to our environment. The process and its children are stopped on the way out.
    """
    port = free_port()
    arguments = [str(part).replace("{port}", str(port)) for part in command]
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            arguments,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            env=os.environ | (env or {}),
            start_new_session=True,  # It gets its own process group, whose id is its pid.
        )
        try:
            server = Server(process, port, Path(log.name))
            _wait_until_healthy(server, health, seconds)
            yield server
        finally:
            _stop(process)


def _wait_until_healthy(server, health, seconds):
    deadline = time.monotonic() + seconds
    while server.process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), _DIRECT.open(server.url + health, timeout=5):
            return
        time.sleep(0.1)
    fate = "is not healthy" if server.process.poll() is None else f"exited with {server.process.returncode}"
    raise RuntimeError(f"{server.process.args} {fate}:\n{server.output()[-4000:]}")


def _stop(process):
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(20)
    with suppress(ProcessLookupError, PermissionError):  # The group is already empty.
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
