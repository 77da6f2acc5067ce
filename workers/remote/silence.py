"""Decides when a request has stalled. Only silence counts, and never how long an answer takes to write.

A healthy request is silent too: in a queue, while a model thinks unseen, or behind a gateway that holds its reply back.
Dropping those would favour short answers, so any sign of them lengthens the wait.
"""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from scaffolding.types.base import check_seconds

BETWEEN_OUTPUTS = 300.0  # This and the next three are the default seconds of silence.
BEFORE_OUTPUT = 900.0
_LOOKUP = 60.0
LONGEST = 7200.0  # for a request that has a reason to be silent
_SLOWEST_TOKENS_PER_SECOND = 5  # That wait grows, so that a model this slow can finish unseen.
_LONGEST_IN_TIMEOUTS = 12  # how far keep-alives extend a `timeout` that the user has set
_SAME_BURST = 0.01  # Requests that were sent within this share of a timeout may reach the server in any order.
_MAX_STALLED = 4096


class Traffic:
    """What one server's requests show about each other. `timeout` replaces the default seconds of silence."""

    def __init__(self, timeout: float | None) -> None:
        if timeout is not None:
            check_seconds("timeout", timeout)
        self.timeout = timeout
        self.last_output = -math.inf  # This and the next are on the event loop's clock.
        self.newest_served = -math.inf  # when the newest request that has had any output was sent
        self.longest_wait = 0.0  # the most seconds that a request has waited for its first output
        self.stalled: set[int] = set()  # the hashes of requests that have timed out

    def watch(self, tokens: int = 0, *, is_silent: bool = False, trusts_keep_alive: bool = False) -> "Watch":
        """A watch for a request that may generate `tokens`. With `is_silent`, they may all come before any output."""
        if self.timeout:
            first = later = self.timeout
            longest = _LONGEST_IN_TIMEOUTS * self.timeout
        else:
            longest = max(LONGEST, tokens / _SLOWEST_TOKENS_PER_SECOND)
            first = longest if is_silent else max(BEFORE_OUTPUT, 2 * self.longest_wait)
            later = BETWEEN_OUTPUTS
        return Watch(self, first, later, longest, math.inf if trusts_keep_alive else longest)

    def watch_lookup(self) -> "Watch":
        """A watch for a request that needs no model, and so waits in no queue."""
        seconds = self.timeout or _LOOKUP
        return Watch(Traffic(seconds), seconds, seconds, seconds, seconds)


class Watch:
    """The silence of one request. Its timer is moved only when it fires, so an event costs no timer."""

    def __init__(self, traffic: Traffic, first: float, later: float, longest: float, kept_alive: float) -> None:
        self.refused = True  # The server has done no work for it. That holds until it is sent.
        self.waited = 0.0  # the seconds of silence after which it timed out, if it did
        self._traffic, self._limit, self._later = traffic, first, later
        self._longest, self._kept_alive = longest, kept_alive
        self._sent = self._last_output = self._last_bytes = 0.0
        self._has_output = False
        self._loop = asyncio.get_running_loop()

    @asynccontextmanager
    async def running(self, request: bytes | None) -> AsyncIterator[None]:
        """Raise `TimeoutError` in the block once the request has stalled."""
        stalled, self.refused = self._traffic.stalled, False
        if stalled and hash(request) in stalled:  # It may have been at work, so its second try gets the longest wait.
            self._limit = self._later = self._longest
        self._sent = self._last_output = self._last_bytes = self._loop.time()
        async with asyncio.timeout(None) as self._timeout:
            self._check()
            try:
                yield
            finally:
                self._timer.cancel()
                if self.waited and not self._traffic.timeout:
                    if len(stalled) >= _MAX_STALLED:
                        stalled.pop()
                    stalled.add(hash(request))

    def on_bytes(self) -> None:
        """The server has sent something, which may be only a keep-alive."""
        self._last_bytes = self._loop.time()

    def on_output(self) -> None:
        """The last bytes held something that the model wrote."""
        traffic = self._traffic
        self._last_output = traffic.last_output = self._last_bytes
        if not self._has_output:
            self._has_output, self._limit = True, self._later
            traffic.newest_served = max(traffic.newest_served, self._sent)
            traffic.longest_wait = min(max(traffic.longest_wait, self._last_bytes - self._sent), LONGEST / 2)

    def _check(self) -> None:
        traffic, now, since = self._traffic, self._loop.time(), self._last_output
        # A server that works on other requests, and has let no later one pass, has this one in its queue.
        if traffic.newest_served <= since + _SAME_BURST * self._limit:
            since = max(since, traffic.last_output)
        # A gateway goes on sending keep-alives when the model behind it has hung, so they count only for a while.
        deadline = max(since + self._limit, min(self._last_bytes + self._limit, since + self._kept_alive))
        if deadline > now:
            self._timer = self._loop.call_at(min(deadline, now + self._later), self._check)
        else:
            self.waited = self._limit if self._last_bytes + self._limit <= now else self._kept_alive
            self._timeout.reschedule(now)
