"""The streaming tool-call parser, which splits a model's output into text and tool calls."""

import codecs
import re
from collections.abc import Iterable
from functools import cache

from scaffolding.reasoning.parser import Part, ReasoningParser
from scaffolding.types.prompt import ToolCall
from scaffolding.workers.common.tool_calls.call_format import CallFormat, Schemas
from scaffolding.workers.common.tool_calls.json_calls import JsonScanner

# This byte never occurs in UTF-8. It prefixes a marker that is a special token, and so must not appear in the text.
SPECIAL = b"\xff"

_MAX_LOOKAHEAD = 512  # bytes, to tell a call without an opener from text
_MAX_STEP = 4096  # bytes that one step searches, so that a turn of many short calls is not searched once for each
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class _Markers:
    """Finds some of a format's markers as text, and all of them as special tokens."""

    def __init__(self, call_format: CallFormat, as_text: Iterable[str]) -> None:
        marked = [*(each.encode() for each in as_text), *(SPECIAL + each.encode() for each in call_format.markers)]
        self.pattern = re.compile(b"|".join(map(re.escape, sorted(marked, key=len, reverse=True))))
        self._partial = {each[:length] for each in marked for length in range(1, len(each))}
        self._first_byte = re.compile(b"|".join({re.escape(each[:1]) for each in marked}))
        self.longest = max(map(len, marked))

    def start_of_partial(self, data: bytearray) -> int:
        """Where the end of `data` that could grow into a marker begins, or `len(data)`."""
        starts = (each.start() for each in self._first_byte.finditer(data, max(0, len(data) - self.longest)))
        return next((start for start in starts if bytes(data[start:]) in self._partial), len(data))


@cache
def _markers_of(call_format: CallFormat) -> tuple[_Markers, _Markers]:
    """The markers that matter outside a call, and those that matter inside one."""
    always = *call_format.openers, *call_format.turn_enders
    unmarked = [call_format.unmarked.start] if call_format.unmarked else []
    return _Markers(call_format, [*always, *unmarked]), _Markers(call_format, [*always, *call_format.closers])


class _Body:
    """The bytes of one call, and whether they end inside a value, where a marker is only quoted."""

    def __init__(self, call_format: CallFormat) -> None:
        self.data = bytearray()
        self.json = JsonScanner()
        self._ends_in_value = call_format.ends_in_value
        self._inside, self._examined = False, 0

    def in_value(self) -> bool:
        if self._ends_in_value is None:
            return self.json.in_string
        self._inside = self._ends_in_value(bytes(self.data[self._examined :]), self._inside)
        self._examined = len(self.data)
        return self._inside


class ToolCallParser:
    """Parses one turn incrementally, in linear time. Bytes that might be the start of a tool call are held back.

    A call inside a thought is text. `opener` is the tag with which the prompt has opened one. With `leading`, only
    calls at the start of the final text count, because structured output may quote a marker in a JSON string.
    """

    def __init__(self, call_format: CallFormat, schemas: Schemas, *, opener: str = "", leading: bool = False) -> None:
        self.awaits_results = False  # The model has ended its turn with a marker that is not an end token.
        self._format, self._schemas, self._leading = call_format, schemas, leading
        self._outside, self._inside = _markers_of(call_format)
        self._after_call = re.compile(b"[\\s%s]+" % re.escape(call_format.list_marks.encode()))
        self._reasoning, self._decoder = ReasoningParser(opener), _Utf8Decoder("replace")
        # Unparsed bytes. A bytearray drops its start without copying, which matters when a whole turn arrives at once.
        self._held = bytearray()
        self._emitted = 0  # How many bytes of `_held` the caller already has as text.
        self._at_start = bool(call_format.first_openers)
        self._had_thought, self._final_is_blank = bool(opener), True
        self._follows_call = False
        self._closed: list[bytearray] = []
        self._open: _Body | None = None

    @property
    def has_complete_call(self) -> bool:
        return bool(self._closed)

    def push(self, data: bytes) -> bytes:
        """Parse more bytes, and return the text that they add."""
        self._held += data
        text = bytearray()
        while self._held and (more := self._advance()) is not None:
            text += more
        return self._skip_emitted(bytes(text))

    def mark_held_as_emitted(self) -> None:
        """Call this after pushing a prefix whose text the caller already has, so that held bytes are not repeated."""
        self._emitted = 0 if self._open else len(self._held)

    def flush(self) -> bytes:
        """End the turn, and return the held bytes that did not start a call. An open call counts as complete."""
        held = self._take(len(self._held)).removeprefix(SPECIAL)
        if self._open is None:
            text = self._on_text(held)
            self._follow(self._reasoning.flush())
            return self._skip_emitted(text)
        self._open.data += held
        self._close()
        return b""

    def calls(self) -> list[ToolCall]:
        """The complete calls. Malformed ones are included, so that the model can be told. Most have no id."""
        read = self._format.read
        return [call for body in self._closed for call in read(body.decode(errors="replace"), self._schemas)]

    def _advance(self) -> bytes | None:
        """Consume one marker or one run of content from `_held`. Return its text, or None if more bytes are needed."""
        held = self._held
        if self._at_start:
            return self._on_first_bytes()
        if self._follows_call:
            if skipped := self._after_call.match(held):
                del held[: skipped.end()]
                return b""
            if self._format.list_marks and held.startswith(b"{"):
                self._begin()
        markers = self._inside if self._open else self._outside
        marker = markers.pattern.search(held, 0, _MAX_STEP + markers.longest)
        if length := min(marker.start() if marker else markers.start_of_partial(held), _MAX_STEP):
            return self._add_to_call(self._open, length) if self._open else self._on_text(self._take(length))
        if not marker:
            return None
        found = bytes(marker[0])
        name, is_special = found.removeprefix(SPECIAL).decode(), found.startswith(SPECIAL)
        if self._open:
            return self._on_marker_in_call(self._open, name, is_special)
        return self._on_marker(name, is_special)

    def _on_first_bytes(self) -> bytes | None:
        openers = [each.encode() for each in self._format.first_openers] if self._may_call() else []
        if opener := next(filter(self._held.startswith, openers), None):
            self._take(len(opener))
            self._begin()
        elif any(each.startswith(self._held) for each in openers):
            return None
        self._at_start = False
        return b""

    def _on_marker(self, marker: str, is_special: bool) -> bytes | None:
        call_format, unmarked = self._format, self._format.unmarked
        if unmarked and marker == unmarked.start and self._may_call():
            ahead = bytes(self._held[is_special : is_special + _MAX_LOOKAHEAD])
            begins = unmarked.begins_call(ahead, self._final_is_blank, self._schemas)
            if begins is None and len(ahead) < _MAX_LOOKAHEAD:
                return None
            if begins:
                self._begin()
                return b""
        taken = self._take(is_special + len(marker.encode()))
        if marker in call_format.openers and self._may_call():
            self._begin()
        elif marker in call_format.turn_enders and self._follows_call:
            self.awaits_results = True
        elif not is_special:
            return self._on_text(taken)
        return b""

    def _on_marker_in_call(self, body: _Body, marker: str, is_special: bool) -> bytes:
        call_format, length = self._format, len(marker.encode())
        del self._held[:is_special]
        if marker in call_format.inner_markers or (not is_special and body.in_value()):
            return self._add_to_call(body, length)
        del self._held[:length]
        self._close()
        if marker in call_format.openers:
            self._begin()
        self.awaits_results |= marker in call_format.turn_enders
        return b""

    def _add_to_call(self, body: _Body, length: int) -> bytes:
        end = None
        if self._format.ends_in_value is None:
            end = body.json.scan(self._held, length, to_object_end=self._format.ends_with_json)
        body.data += self._take(end or length)
        if end:
            self._close()
        return b""

    def _on_text(self, data: bytes) -> bytes:
        self._follows_call = False
        self._follow(self._reasoning.push(self._decoder.decode(data)))
        return data

    def _may_call(self) -> bool:
        """Whether a call can begin here. A marker is no part of a thought's tag, so one that was pending is settled."""
        self._follow(self._reasoning.flush())
        return self._reasoning.unclosed is None and (self._final_is_blank or not self._leading)

    def _follow(self, parts: list[Part]) -> None:
        for kind, text in parts:
            if kind == "late closer" and not self._had_thought:  # The calls so far were in a thought after all.
                self._closed.clear()
            self._had_thought |= kind in ("thought", "late closer")
            self._final_is_blank = kind != "final" or (self._final_is_blank and text.isspace())

    def _begin(self) -> None:
        self._open, self._emitted, self._follows_call = _Body(self._format), 0, False

    def _close(self) -> None:
        assert self._open is not None
        self._closed.append(self._open.data)
        self._open, self._follows_call = None, True

    def _take(self, length: int) -> bytes:
        taken = bytes(self._held[:length])
        del self._held[:length]
        return taken

    def _skip_emitted(self, text: bytes) -> bytes:
        skipped, self._emitted = self._emitted, max(0, self._emitted - len(text))
        return text[skipped:]
