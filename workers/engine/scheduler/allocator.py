"""`SlotAllocator`: the free list of KV slots, which with the radix cache does the work of a block manager.

It keeps a prompt's slots contiguous, which a GPU reads faster.
"""

import numpy as np
from numpy.typing import NDArray


class SlotAllocator:
    """Prefill takes slots from the front, where the longest contiguous runs are. Decodes take them from the back."""

    def __init__(self, slots: NDArray[np.int32]) -> None:
        self.ready = slots  # the free slots that `allocate` can hand out
        self._freed: list[NDArray[np.int32]] = []  # those that wait for the next `defragment`
        self._count = len(slots)

    def __len__(self) -> int:
        return self._count

    def all(self) -> NDArray[np.int32]:
        return np.concatenate([self.ready, *self._freed])

    def defragment(self) -> None:
        """Make the freed slots ready, and sort all of them so that the longest contiguous runs come first."""
        slots = np.sort(self.all())
        starts = np.flatnonzero(np.diff(slots, prepend=slots[:1]) != 1)
        lengths = np.diff(starts, append=len(slots))
        self.ready, self._freed = slots[np.argsort(-lengths.repeat(lengths), kind="stable")], []

    def allocate(self, count: int, contiguous: bool) -> NDArray[np.int32]:
        assert count <= len(self.ready)
        self._count -= count
        if contiguous:
            taken, self.ready = self.ready[:count], self.ready[count:]
        else:
            rest = len(self.ready) - count
            self.ready, taken = self.ready[:rest], self.ready[rest:]
        return taken.copy()  # a view would keep the whole free list alive

    def free(self, slots: NDArray[np.int32]) -> None:
        if len(slots):
            self._freed.append(slots.copy())
            self._count += len(slots)
