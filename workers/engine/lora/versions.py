"""`AdapterVersions`: makes it safe to replace an adapter's weights while the engine serves requests."""

import asyncio
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager


class AdapterVersions:
    """A readers-writer lock for one adapter. Each version of its weights has its own namespace in the prefix cache."""

    def __init__(self) -> None:
        self._namespace = object()  # not the adapter's name, which stays the same when the weights change
        self._lock = asyncio.Lock()
        self._users = 0
        self._unused = asyncio.Event()

    @asynccontextmanager
    async def current(self) -> AsyncIterator[Hashable]:
        """Keep the current weights in place for one request, and yield their cache namespace."""
        async with self._lock:
            self._users += 1
        try:
            yield self._namespace
        finally:
            self._users -= 1
            if not self._users:
                self._unused.set()

    @asynccontextmanager
    async def replacing(self) -> AsyncIterator[None]:
        """Wait for the requests that use the old weights, and hold back new ones until the block ends."""
        async with self._lock:
            while self._users:
                self._unused.clear()
                await self._unused.wait()
            self._namespace = object()
            yield
