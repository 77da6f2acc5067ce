"""`Replicas`: separate compilations of one grammar, which let its sequences get their bitmasks in parallel.

All copies of an llguidance matcher, deep ones too, share a lexer, and lock it for the whole of each bitmask. So the
samples of a vote would take turns, however many threads there are.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, Future
from itertools import count
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLMatcher

_SEQUENCES_PER_REPLICA = 4  # before the next replica is used, so a grammar that is little used is compiled only once


class Replicas:
    """Compiles the first replica at once, and up to `most` in all as sequences ask for them."""

    def __init__(self, build: Callable[[], "LLMatcher"], executor: Executor, most: int) -> None:
        self.first = build()
        # A lexer that has reached a limit fails every later sequence too, so after a failure these are not used again.
        self.failed = False
        self._build, self._executor, self._most = build, executor, most
        self._others: dict[int, Future[LLMatcher]] = {}
        self._uses = count()

    def keep_only_first(self) -> None:
        """Let go of the other replicas, which are freed when their running sequences end."""
        self._others, self._uses = {}, count()

    async def take(self) -> "LLMatcher":
        """The initial state for one more sequence. It is shared, so copy it before advancing it."""
        index = next(self._uses) // _SEQUENCES_PER_REPLICA % self._most
        if not index:
            return self.first
        if index not in self._others:
            self._others[index] = self._executor.submit(self._build)
        replica = self._others[index]
        # Other sequences wait for the same future, so cancelling this one must not cancel it.
        return replica.result() if replica.done() else await asyncio.shield(asyncio.wrap_future(replica))
