"""A script that runs an MCP server, and kills all of the server's descendants when it is no longer needed.

That is when the server exits, when this script gets SIGTERM, or when its parent dies. The SDK leaves a server's
children running if the server itself exits, and does not notice the exit while a child holds the pipe open. So the SDK
starts this script instead, as the leader of a new process session. It imports only the standard library.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

# With this prctl option, Linux makes every orphaned descendant our child, even one that left the process group.
_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.05
# The wait between SIGTERM and killing the descendants. It must end before the SDK sends us SIGKILL, after 2 s.
_GRACE_SECONDS = 1.0


def main(parent: int, command: list[str]) -> None:
    deadline = float("inf")

    def stop(*_: object) -> None:
        nonlocal deadline
        deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)

    signal.signal(signal.SIGTERM, stop)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    try:
        server = subprocess.Popen(command)
    except OSError as error:
        sys.exit(f"{command[0]}: {error.strerror}")
    # Only the server may hold the pipes, so that the SDK sees them close.
    os.close(0)
    os.close(1)
    while time.monotonic() < deadline and os.waitpid(-1, os.WNOHANG)[0] != server.pid:
        if os.getppid() != parent and deadline == float("inf"):
            os.killpg(0, signal.SIGTERM)
        time.sleep(_POLL_SECONDS)
    while children := _children():  # A killed child's own children become ours, so we repeat.
        for child in children:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    os.killpg(0, signal.SIGKILL)  # Without /proc, the process group is all that we can find.


def _children() -> list[int]:
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):  # The process has just exited.
            if int((process / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(process.name))
    return found


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
