"""Triton merges queued requests into a batch, and the deployment fails a batch whose sampling options differ."""

import asyncio
from collections import deque
from collections.abc import Hashable


class Gate:
    """Admits up to `width` requests at once, all with one key. First come, first served, so that no key starves."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._key: Hashable = None
        self._inside = 0
        self._waiting: deque[tuple[Hashable, asyncio.Future[None]]] = deque()

    async def enter(self, key: Hashable) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append((key, turn))
        self._admit()
        try:
            await turn
        except asyncio.CancelledError:
            if turn.cancelled():
                self._admit()
            else:  # its turn and the cancellation crossed
                self.leave()
            raise

    def leave(self) -> None:
        self._inside -= 1
        self._admit()

    def _admit(self) -> None:
        """The first in line picks the key, and all that wait with the same key go along, to fill the batch."""
        self._waiting = deque((key, turn) for key, turn in self._waiting if not turn.cancelled())
        if not self._waiting or (self._inside and self._waiting[0][0] != self._key):
            return
        self._key = self._waiting[0][0]
        for entry in [entry for entry in self._waiting if entry[0] == self._key][: self._width - self._inside]:
            self._waiting.remove(entry)
            self._inside += 1
            entry[1].set_result(None)
