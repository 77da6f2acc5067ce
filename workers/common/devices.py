"""Choosing a device and a dtype, and sharing one device's memory between models."""

import os
import re
import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

import torch

from scaffolding.errors import ConfigError

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_OVERFLOWS_FLOAT16 = re.compile(r"gemma|^glm4$|t5$")  # families whose activations can pass 65,504
_CACHE_SHARE = 0.88  # of the free memory; the rest is for graphs, classifiers' activations and the user's own work
_MOST_CPU_BYTES = 4 * 2**30
_CGROUP = Path("/sys/fs/cgroup")
# In each version of cgroups: the file with a container's limit, and the figure for what it holds and cannot drop.
_CONTAINER_LIMITS = {"memory.max": "anon", "memory/memory.limit_in_bytes": "total_rss"}


def parse_device(device: str | torch.device | None) -> torch.device:
    try:
        parsed = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except (RuntimeError, TypeError):
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise ConfigError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {device!r}")
    if parsed.type == "cpu":
        return torch.device("cpu")
    if (parsed.index or 0) >= (count := torch.cuda.device_count()):
        raise ConfigError(f"There is no {parsed}: torch sees {count} GPUs. Use device='cpu', or a CUDA build of torch.")
    return torch.device("cuda", torch.cuda.current_device() if parsed.index is None else parsed.index)


def parse_dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    if dtype is None:
        return None
    if (parsed := _DTYPES.get(str(dtype).removeprefix("torch."))) is None:
        raise ConfigError(f"dtype must be one of {', '.join(_DTYPES)}, got {dtype!r}")
    return parsed


def pick_dtype(device: torch.device, family: str) -> torch.dtype:
    """bfloat16 where the hardware computes in it. Emulated, it is slower than float32. `family` is a model type."""
    if device.type == "cuda":
        return gpu_dtype(torch.cuda.get_device_capability(device), family)
    native = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    return torch.bfloat16 if native else torch.float32


def gpu_dtype(capability: tuple[int, int], family: str) -> torch.dtype:
    if capability >= (8, 0):
        return torch.bfloat16
    return torch.float32 if _OVERFLOWS_FLOAT16.search(family) else torch.float16


class _LoadGroup:
    """Models that are loading onto one device at the same time."""

    def __init__(self) -> None:
        self.loading = 0
        self.caches = 0
        self.free_bytes = 0
        self.loaded = threading.Event()


_lock = threading.Lock()
_groups: dict[torch.device, _LoadGroup] = {}


class MemoryReservation:
    """A model's place on a device. Take it before loading begins, and load the weights inside its `with` block.

    A KV cache takes whatever memory it is offered. So it is sized only when all models that started together have
    their weights, and those that want a cache share the rest evenly.
    """

    def __init__(self, device: torch.device, *, wants_cache: bool) -> None:
        self.device = device
        with _lock:
            self._group = _groups.setdefault(device, _LoadGroup())
            self._group.loading += 1
            self._group.caches += wants_cache

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with _lock:
            self._group.loading -= 1
            if not self._group.loading:
                del _groups[self.device]
                try:
                    self._group.free_bytes = cache_bytes(self.device, free_bytes(self.device))
                finally:
                    self._group.loaded.set()

    def share(self) -> int:
        """Wait for the others' weights, and return the bytes that are ours."""
        self._group.loaded.wait()
        return self._group.free_bytes // self._group.caches


def free_bytes(device: torch.device) -> int:
    """Where the system does not tell, so many that nothing is refused."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    try:
        found = re.findall(r"(?:MemAvailable|SwapFree): +(\d+) kB", Path("/proc/meminfo").read_text())
    except OSError:
        found = []
    free = 1024 * sum(map(int, found)) if len(found) == 2 else _physical_bytes() or 2**40
    for file, held in _CONTAINER_LIMITS.items():
        with suppress(OSError, ValueError):  # the limit reads "max" if there is none
            limit = _CGROUP / file
            free = min(free, most := int(limit.read_text()))
            figures = dict(line.split() for line in limit.with_name("memory.stat").read_text().splitlines())
            free = min(free, most - int(figures.get(held, 0)))
    return free


def cache_bytes(device: torch.device, free: int) -> int:
    """How much of what is free the KV caches may take. A CPU's costs only the pages that it comes to use."""
    if device.type == "cuda":
        return int(free * _CACHE_SHARE)
    return min(int(free * _CACHE_SHARE), _MOST_CPU_BYTES, _physical_bytes() // 4 or _MOST_CPU_BYTES // 2)


def most_cache_bytes(device: torch.device, free: int) -> int:
    """For a size that the user asks for. A CPU grants more than is free, which is harmless until the cache fills."""
    return free if device.type == "cuda" else max(free, _physical_bytes())


def _physical_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 0
