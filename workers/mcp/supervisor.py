"""Run a command, and end all that it started when it exits, when we are told to stop, or when our parent dies.

The SDK leaves a server's children alone if the server itself exits, and never notices that exit while one of them holds
the pipe. This script stands between the two, as the leader of the session that the SDK makes. It needs no package.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

_SET_CHILD_SUBREAPER = 36  # Linux then hands us every orphan below, also one that has left the process group
_POLL = 0.05  # seconds
_GRACE = 1.0  # seconds from SIGTERM to the sweep, which must come before the SDK's SIGKILL after 2


def main(parent: int, command: list[str]) -> None:
    deadline = float("inf")

    def stop(*_: object) -> None:
        nonlocal deadline
        deadline = min(deadline, time.monotonic() + _GRACE)

    signal.signal(signal.SIGTERM, stop)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    try:
        server = subprocess.Popen(command)
    except OSError as error:
        sys.exit(f"{command[0]}: {error.strerror}")
    os.close(0)
    os.close(1)
    while time.monotonic() < deadline and os.waitpid(-1, os.WNOHANG)[0] != server.pid:
        if os.getppid() != parent and deadline == float("inf"):
            os.killpg(0, signal.SIGTERM)
        time.sleep(_POLL)
    while children := _children():  # theirs become ours as they die
        for child in children:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    os.killpg(0, signal.SIGKILL)  # all that can be done where there is no /proc


def _children() -> list[int]:
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):  # it has just ended
            if int((process / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(process.name))
    return found


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
