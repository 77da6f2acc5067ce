"""The free slots of the KV memory, arranged so that a prompt gets them in a row. A GPU reads such a prompt faster."""

import numpy as np
from numpy.typing import NDArray


class SlotAllocator:
    """Prompts take from one end, where the longest runs are. Decodes, which need no runs, use up the scraps."""

    def __init__(self, slots: NDArray[np.int32]) -> None:
        self.arranged = slots  # those that can be taken
        self._returned: list[NDArray[np.int32]] = []
        self._count = len(slots)

    def __len__(self) -> int:
        return self._count

    def all(self) -> NDArray[np.int32]:
        return np.concatenate([self.arranged, *self._returned])

    def arrange(self) -> None:
        """Take in those that were given back, and put the longest runs first."""
        slots = np.sort(self.all())
        starts = np.flatnonzero(np.diff(slots, prepend=slots[:1]) != 1)
        lengths = np.diff(starts, append=len(slots))
        self.arranged, self._returned = slots[np.argsort(-lengths.repeat(lengths), kind="stable")], []

    def take(self, count: int, in_a_row: bool) -> NDArray[np.int32]:
        assert count <= len(self.arranged)
        self._count -= count
        if in_a_row:
            taken, self.arranged = self.arranged[:count], self.arranged[count:]
        else:
            rest = len(self.arranged) - count
            self.arranged, taken = self.arranged[:rest], self.arranged[rest:]
        return taken.copy()  # a view would keep the whole arrangement alive

    def give_back(self, slots: NDArray[np.int32]) -> None:
        if len(slots):
            self._returned.append(slots.copy())
            self._count += len(slots)
