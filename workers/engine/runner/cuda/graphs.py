"""`CudaGraphs`: captures a function once for each of a few padded batch sizes, and replays it."""

import bisect
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

T = TypeVar("T")


def padded_sizes(largest: int) -> list[int]:
    """The sizes to capture. All are multiples of 4, so every input is aligned alike and each kernel compiles once."""
    sizes = [4, 8, 16]
    while sizes[-1] < largest:
        last = sizes[-1]
        sizes.append(last + (16 if last < 64 else 32 if last < 256 else 64 if last < 1024 else 256))
    return sizes


class CudaGraphs(Generic[T]):
    """The function must read only fixed buffers.

    Graphs that share a memory pool overwrite each other's outputs, so use an output before running the next graph.
    """

    def __init__(self, largest: int) -> None:
        self.sizes = padded_sizes(largest)
        self._captured: dict[int, tuple[torch.cuda.CUDAGraph, T]] = {}

    def padded(self, count: int) -> int:
        return self.sizes[bisect.bisect_left(self.sizes, count)]

    def run(self, function: Callable[[int], T], size: int) -> T:
        """Replay the graph for `size`, or call `function` if nothing was captured."""
        if not self._captured:
            return function(size)
        graph, result = self._captured[size]
        graph.replay()
        return result

    def capture(self, function: Callable[[int], T], pool: Any, prepare: Callable[[int], None] = lambda _: None) -> None:
        for size in reversed(self.sizes):  # largest first, so that the others fit in its memory
            prepare(size)
            function(size)  # a warm-up, since compiling and autotuning cannot happen during capture
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, capture_error_mode="thread_local")  # other engines may be running
            try:
                self._captured[size] = graph, function(size)
            finally:
                graph.capture_end()
