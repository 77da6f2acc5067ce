"""The process's one connection to Ray, which its `RayWorker`s share, and the local cluster that it may have started."""

import logging
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants
from ray.exceptions import RayError

from scaffolding.errors import ConfigError, WorkerError

T = TypeVar("T")

_CONNECT_SECONDS = 10
_LOCAL = "local"


class Lease:
    """One worker's reference to the shared connection. The first to open connects, and the last to close disconnects.

    The methods block, so callers run them in a thread.
    """

    _lock = threading.Lock()
    _open: "set[Lease]" = set()  # noqa: RUF012
    _undo = ExitStack()
    _address: str | None = None  # The first lease's address, or None if the program had initialised Ray itself.

    def __init__(self) -> None:
        self._closed = False

    @property
    def is_local(self) -> bool:
        """Whether we started the cluster ourselves, in which case no node will be added."""
        return Lease._address == _LOCAL

    def open(self, address: str | None) -> None:
        with Lease._lock:
            if self._closed:  # The worker's start was cancelled, and `close` got the lock first.
                return
            if ray.is_initialized():
                if address not in (None, "auto", Lease._address, joined := ray.get_runtime_context().gcs_address):
                    raise ConfigError(
                        f"This process is connected to Ray at {joined}, and cannot also join {address}: "
                        "drop the address, or use one cluster."
                    )
            else:
                address = address or os.environ.get("RAY_ADDRESS") or _LOCAL
                with ExitStack() as undo:
                    undo.enter_context(joined_to(undo.enter_context(local_cluster()) if address == _LOCAL else address))
                    Lease._undo.push(undo.pop_all())
                Lease._address = address
            Lease._open.add(self)

    def run(self, call: Callable[[], T]) -> T:
        """Run `call` while Ray cannot be shut down. After a shutdown, Ray's API would silently start a new cluster."""
        with Lease._lock:
            if self._closed or not ray.is_initialized():
                raise WorkerError("Ray has been shut down.")
            return call()

    def close(self, actors: Iterable[Any]) -> None:
        with Lease._lock:
            for actor in actors if ray.is_initialized() else ():
                with suppress(RayError, ValueError):  # The actor's cluster is one that the program has since left.
                    ray.kill(actor)
            self._closed = True
            Lease._open.discard(self)
            if not Lease._open:
                Lease._address = None
                Lease._undo.close()


@contextmanager
def local_cluster(cpus: int | None = None) -> Iterator[str]:
    """Start a one-node cluster and yield its address. It ends with the block, or when this process dies."""
    if sys.platform == "win32":
        raise ConfigError("On Windows, start Ray with `ray start --head`, and give its address.")
    command = [
        sys.executable,
        "-P",
        str(Path(__file__).with_name("local_cluster.py")),
        *([f"--cpus={cpus}"] if cpus else []),
    ]
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True, start_new_session=True) as head,
    ):
        assert head.stdout
        try:
            if not (address := head.stdout.readline().strip()):
                log.seek(0)
                cause = log.read().decode(errors="replace").strip()[-1500:]
                raise WorkerError(f"A local cluster of Ray {ray.__version__} did not start:\n{cause}")
            yield address
        finally:
            head.terminate()  # Closing its stdin is not enough if a fork of this process also holds the pipe.


@contextmanager
def joined_to(address: str) -> Iterator[None]:
    """Connect this process to the cluster at `address` as a driver, for the length of the block."""
    if address != "auto":
        _check_reachable(address)
    # With this flag on, Ray replaces a loopback address with the one that routes to a public host, which it probes. A
    # driver does not need that, since it takes the address of the node that it runs on.
    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        ray.shutdown()
        raise ConfigError(
            f"Cannot join Ray at {address}: {error}\nRun on a node of the cluster, with its releases of Ray and Python."
        ) from error
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before
    try:
        yield
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Fail quickly on a wrong address, which `ray.init` would retry for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port or "@" in address or "/" in address:  # The error omits the address, which may hold a token.
        raise ConfigError("A Ray address is HOST:PORT of the head node, 'auto' or 'local'. ray:// is not supported.")
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise ConfigError(f"No Ray cluster answers at {address}: {error.strerror or error}.") from None
