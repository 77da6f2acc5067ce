"""Work on fixed buffers, padded to a few sizes, so that each size can be one CUDA graph."""

import bisect
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

T = TypeVar("T")


def padded_sizes(most: int) -> list[int]:
    """Multiples of 4, which keeps every input aligned alike, so that each kernel compiles once."""
    sizes = [4, 8, 16]
    while sizes[-1] < most:
        last = sizes[-1]
        sizes.append(last + (16 if last < 64 else 32 if last < 256 else 64 if last < 1024 else 256))
    return sizes


class Graphs(Generic[T]):
    """Graphs that share a pool write over each other's results, so use one before running the next."""

    def __init__(self, most: int) -> None:
        self.sizes = padded_sizes(most)
        self._captured: dict[int, tuple[torch.cuda.CUDAGraph, T]] = {}

    def padded(self, count: int) -> int:
        return self.sizes[bisect.bisect_left(self.sizes, count)]

    def run(self, work: Callable[[int], T], size: int) -> T:
        """Replay `work` if it was captured, and otherwise call it."""
        if not self._captured:
            return work(size)
        graph, result = self._captured[size]
        graph.replay()
        return result

    def capture(self, work: Callable[[int], T], pool: Any, prepare: Callable[[int], None] = lambda _: None) -> None:
        for size in reversed(self.sizes):  # largest first, so that the others fit in its memory
            prepare(size)
            work(size)  # compiling and choosing algorithms cannot happen inside a capture
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, capture_error_mode="thread_local")  # other models may be at work
            try:
                self._captured[size] = graph, work(size)
            finally:
                graph.capture_end()
