"""Keeps each task on one edition of its adapter's weights, and each edition apart in the prefix cache."""

import asyncio
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager


class AdapterVersions:
    """Of one adapter name."""

    def __init__(self) -> None:
        self._namespace = object()  # never the name, which outlives the weights
        self._turn = asyncio.Lock()
        self._users = 0
        self._unused = asyncio.Event()

    @asynccontextmanager
    async def current(self) -> AsyncIterator[Hashable]:
        async with self._turn:
            self._users += 1
        try:
            yield self._namespace
        finally:
            self._users -= 1
            if not self._users:
                self._unused.set()

    @asynccontextmanager
    async def replacing(self) -> AsyncIterator[None]:
        """Waits for the tasks that have begun, and holds back the others."""
        async with self._turn:
            while self._users:
                self._unused.clear()
                await self._unused.wait()
            self._namespace = object()
            yield
