"""For how much of the time a GPU has a kernel running, by the driver's own count, which slows nothing down."""

import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from scaffolding.errors import ConfigError

_STALE = 10  # readings: they come every 0.1 s, and each covers up to a second before it


@contextmanager
def readings(gpu_uuid: str) -> Iterator[list[str]]:
    """When the block has ended, the list holds the percentages that were read during it."""
    if (program := shutil.which("nvidia-smi")) is None:
        raise ConfigError("--compare idle needs nvidia-smi, which is not on PATH.")
    query = [f"--id=GPU-{gpu_uuid}", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]
    lines: list[str] = []
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen([program, *query], stdout=log) as watcher:
            try:
                yield lines
            finally:
                watcher.terminate()
        log.seek(0)
        lines += log.read().split()


def busy_share(lines: list[str]) -> float | None:
    """None if the job was too short, or the driver does not count, as on a slice of a GPU."""
    percentages = [int(line) for line in lines[_STALE:] if line.isdigit()]
    return statistics.mean(percentages) / 100 if percentages else None
