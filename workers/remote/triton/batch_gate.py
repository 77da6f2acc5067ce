"""Keeps requests with different sampling options out of one Triton batch.

Triton's dynamic batcher merges whatever requests are queued, and the deployment fails a batch whose options differ.
"""

import asyncio
from collections import deque
from collections.abc import Hashable


class BatchGate:
    """A semaphore for up to `limit` requests that all have the same key. It admits in order, so no key starves."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._key: Hashable = None
        self._in_flight = 0
        self._waiting: deque[tuple[Hashable, asyncio.Future[None]]] = deque()

    async def acquire(self, key: Hashable) -> None:
        admitted = asyncio.get_running_loop().create_future()
        self._waiting.append((key, admitted))
        self._admit()
        try:
            await admitted
        except asyncio.CancelledError:
            if admitted.cancelled():
                self._admit()
            else:  # It was admitted just before the cancellation, so it holds a slot.
                self.release()
            raise

    def release(self) -> None:
        self._in_flight -= 1
        self._admit()

    def _admit(self) -> None:
        """Admit the oldest waiter, and to fill the batch, the other waiters that have its key."""
        self._waiting = deque((key, admitted) for key, admitted in self._waiting if not admitted.cancelled())
        if not self._waiting or (self._in_flight and self._waiting[0][0] != self._key):
            return
        self._key = self._waiting[0][0]
        for entry in [entry for entry in self._waiting if entry[0] == self._key][: self._limit - self._in_flight]:
            self._waiting.remove(entry)
            self._in_flight += 1
            entry[1].set_result(None)
