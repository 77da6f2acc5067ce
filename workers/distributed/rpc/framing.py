"""Framing: batches items into numbered frames, and restores their order on the other side.

An item arrives once and in order, or not at all. Frames are never resent: heartbeats reveal a loss, and the scheduler
retries the task.
"""

import asyncio
import base64
import logging
from collections.abc import Callable

from scaffolding.errors import ConfigError
from scaffolding.workers.distributed.rpc.messages import (
    FRAME,
    MAX_RESULT_BYTES,
    VERSION,
    Fragment,
    Frame,
    MalformedMessage,
    VersionMismatch,
    encode,
    parse_versioned,
    validate,
)

log = logging.getLogger("scaffolding")

REORDER_SECONDS = 0.1  # Later frames wait this long for a missing one.
MIN_FRAME_BYTES = 1024
_MAX_HELD_FRAMES = 256
_MAX_HEADER_BYTES = 256  # This bounds the size of a frame without its items.


def check_max_bytes(max_bytes: int) -> None:
    if isinstance(max_bytes, bool) or not isinstance(max_bytes, int) or max_bytes < MIN_FRAME_BYTES:
        raise ConfigError(f"max_bytes must be a whole number of at least {MIN_FRAME_BYTES}, got {max_bytes!r:.60}")


def decode_frame(data: bytes, max_bytes: int) -> Frame:
    return validate(FRAME, parse_versioned(data, max_bytes))


class RateLimitedLog:
    """Logs the 1st, 2nd, 4th, 8th and so on of the dropped messages, so that a flood of them does not flood the log."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.count = 0

    def report(self, reason: MalformedMessage) -> None:
        self.count += 1
        if self.count.bit_count() == 1:
            what = "refused a peer" if isinstance(reason, VersionMismatch) else "dropped a malformed message"
            log.warning("%s %s (%d so far): %s", self._name, what, self.count, reason)


class FrameWriter:
    """Batches the items that are put during one iteration of the event loop into frames of at most `max_bytes`."""

    def __init__(self, send: Callable[[bytes], object], client: str, member: str, epoch: int, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._send = send
        self._header = f'{{"v":{VERSION},"client":"{client}","member":"{member}","epoch":{epoch},"seq":'.encode()
        self._seq = 0
        self._items: list[bytes] = []
        self._size = 0

    @property
    def max_item_bytes(self) -> int:
        return self.max_bytes - _MAX_HEADER_BYTES

    def put(self, item: bytes) -> None:
        if self._size + len(item) > self.max_item_bytes:
            self.flush()
        if not self._items:
            asyncio.get_running_loop().call_soon(self.flush)
        self._items.append(item)
        self._size += len(item) + 1

    def put_fragmented(self, item: bytes) -> None:
        """Put an item of any size, splitting it into fragments if it does not fit one frame."""
        if len(item) <= self.max_item_bytes:
            self.put(item)
            return
        # base64 writes 4 bytes for every 3, and 100 bytes are left for a fragment's other fields.
        step = (self.max_item_bytes - 100) // 4 * 3
        for index, start in enumerate(range(0, len(item), step)):
            data = base64.b64encode(item[start : start + step]).decode()
            self.put(encode(Fragment(kind="fragment", index=index, last=start + step >= len(item), data=data)))

    def flush(self) -> None:
        if not self._items:
            return
        data = b'%b%d,"items":[%b]}' % (self._header, self._seq, b",".join(self._items))
        self._seq, self._items, self._size = self._seq + 1, [], 0
        try:
            self._send(data)
        except Exception as error:  # This counts as a lost frame, which the heartbeats reveal.
            log.info("A message could not be sent: %s", type(error).__name__)


class ReorderBuffer:
    """Delivers frames in sequence order. It drops duplicates, and frames that arrive after it gave up on them."""

    def __init__(self, deliver: Callable[[Frame], None]) -> None:
        self._deliver = deliver
        self._next = 0
        self._held: dict[int, Frame] = {}
        self._timer: asyncio.TimerHandle | None = None

    def put(self, frame: Frame) -> None:
        if frame.seq < self._next:
            return
        self._held[frame.seq] = frame
        if len(self._held) > _MAX_HELD_FRAMES:
            self._next = min(self._held)
        self._advance()

    def skip_gaps(self) -> None:
        """Stop waiting for missing frames, and deliver all that are held."""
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


class Reassembler:
    """Joins the fragments of an item. They are sent back to back, so a gap in their indices means that one was lost."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._next = 0

    def reset(self) -> None:
        self._data, self._next = bytearray(), 0

    def add(self, fragment: Fragment) -> bytes | None:
        """Return the whole item once its last fragment has arrived."""
        if fragment.index != self._next:
            self.reset()
            if fragment.index:
                return None
        try:
            self._data += base64.b64decode(fragment.data, validate=True)
        except ValueError:
            self.reset()
            raise MalformedMessage("a fragment is not base64") from None
        self._next += 1
        if len(self._data) > MAX_RESULT_BYTES:
            self.reset()
            raise MalformedMessage(f"its fragments have more than {MAX_RESULT_BYTES:,} bytes")
        if not fragment.last:
            return None
        whole = bytes(self._data)
        self.reset()
        return whole
