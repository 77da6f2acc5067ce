"""Items into numbered messages and out again, so that each arrives in order and once, or not at all."""

import asyncio
import base64
import logging
from collections.abc import Callable

from scaffolding.errors import ConfigError
from scaffolding.workers.distributed.rpc.messages import (
    FRAME,
    MAX_RESULT_BYTES,
    VERSION,
    Frame,
    Malformed,
    Part,
    encode,
    validated,
    versioned,
)

log = logging.getLogger("scaffolding")

REORDER_SECONDS = 0.1  # that later messages wait for a missing one
_MOST_HELD = 256  # messages
_ENVELOPE = 256  # bytes, at most, of a frame without its items


def check_limit(max_bytes: int) -> None:
    if isinstance(max_bytes, bool) or not isinstance(max_bytes, int) or max_bytes < 1024:
        raise ConfigError(f"max_bytes must be a whole number of at least 1024, got {max_bytes!r:.60}")


def frame_of(data: bytes, max_bytes: int) -> Frame:
    return validated(FRAME, versioned(data, max_bytes))


class Complaints:
    """Logs the 1st, 2nd, 4th, 8th... dropped message, so that a flood of them does not flood the log."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.count = 0

    def __call__(self, reason: Malformed) -> None:
        self.count += 1
        if self.count.bit_count() == 1:
            log.warning("%s dropped a malformed message (%d so far): %s", self._name, self.count, reason)


class Outbox:
    """Sends what was put during one turn of the event loop together."""

    def __init__(self, send: Callable[[bytes], object], client: str, member: str, epoch: int, max_bytes: int) -> None:
        self.room = max_bytes - _ENVELOPE  # for one item
        self._send = send
        self._head = f'{{"v":{VERSION},"client":"{client}","member":"{member}","epoch":{epoch},"seq":'.encode()
        self._seq = 0
        self._items: list[bytes] = []
        self._size = 0

    def put(self, item: bytes) -> None:
        if self._size + len(item) > self.room:
            self.flush()
        if not self._items:
            asyncio.get_running_loop().call_soon(self.flush)
        self._items.append(item)
        self._size += len(item) + 1

    def put_any_size(self, item: bytes) -> None:
        if len(item) <= self.room:
            self.put(item)
            return
        step = (self.room - 100) // 4 * 3  # base64 writes 4 bytes for 3, and a part has fields of its own
        for index, start in enumerate(range(0, len(item), step)):
            data = base64.b64encode(item[start : start + step]).decode()
            self.put(encode(Part(kind="part", index=index, last=start + step >= len(item), data=data)))

    def flush(self) -> None:
        if not self._items:
            return
        data = b'%b%d,"items":[%b]}' % (self._head, self._seq, b",".join(self._items))
        self._seq, self._items, self._size = self._seq + 1, [], 0
        try:
            self._send(data)
        except Exception as error:  # a lost message like any other, which the heartbeats find
            log.info("A message could not be sent: %s", type(error).__name__)


class Inbox:
    """Drops repeats, and restores the order. A message that comes after the wait for it is dropped too."""

    def __init__(self, deliver: Callable[[Frame], None]) -> None:
        self._deliver = deliver
        self._next = 0
        self._held: dict[int, Frame] = {}
        self._timer: asyncio.TimerHandle | None = None

    def put(self, frame: Frame) -> None:
        if frame.seq < self._next:
            return
        self._held[frame.seq] = frame
        if len(self._held) > _MOST_HELD:
            self._next = min(self._held)
        self._advance()

    def skip_gaps(self) -> None:
        """Deliver all that is held, and wait no longer for what is missing."""
        while self._held:
            self._next = min(self._held)
            self._advance()

    def close(self) -> None:
        self._held.clear()
        self._advance()

    def _advance(self) -> None:
        while frame := self._held.pop(self._next, None):
            self._next += 1
            self._deliver(frame)
        if self._held and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(REORDER_SECONDS, self.skip_gaps)
        elif self._timer and not self._held:
            self._timer.cancel()
            self._timer = None


class Assembly:
    """Joins the parts of an item. They are sent with nothing between them, so a break means that one is lost."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._next = 0

    def reset(self) -> None:
        self._data, self._next = bytearray(), 0

    def add(self, part: Part) -> bytes | None:
        if part.index != self._next:
            self.reset()
            if part.index:
                return None
        try:
            self._data += base64.b64decode(part.data, validate=True)
        except ValueError:
            self.reset()
            raise Malformed("a part is not base64") from None
        self._next += 1
        if len(self._data) > MAX_RESULT_BYTES:
            self.reset()
            raise Malformed(f"its parts have more than {MAX_RESULT_BYTES:,} bytes")
        if not part.last:
            return None
        whole = bytes(self._data)
        self.reset()
        return whole
