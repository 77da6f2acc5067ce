"""Samples GPU utilization with nvidia-smi. The driver does the counting, so the workload is not slowed down."""

import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from scaffolding.errors import ConfigError

# Readings come every 0.1 s and each covers up to the previous second, so the first ten predate the workload.
_STALE_READINGS = 10


@contextmanager
def readings(gpu_uuid: str) -> Iterator[list[str]]:
    """Yield a list that is filled, when the block ends, with the utilization percentages read during it."""
    if (program := shutil.which("nvidia-smi")) is None:
        raise ConfigError("--compare idle needs nvidia-smi, which is not on PATH.")
    query = [f"--id=GPU-{gpu_uuid}", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]
    lines: list[str] = []
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen([program, *query], stdout=log) as process:
            try:
                yield lines
            finally:
                process.terminate()
        log.seek(0)
        lines += log.read().split()


def busy_fraction(lines: list[str]) -> float | None:
    """The mean utilization from 0 to 1, or None if the run was too short or the driver gave none, as under MIG."""
    percentages = [int(line) for line in lines[_STALE_READINGS:] if line.isdigit()]
    return statistics.mean(percentages) / 100 if percentages else None
