"""The streaming tool-call parser, which splits a model's output into text and tool calls.

Hermes and Qwen write `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, any number of times.
Llama 3 writes `{"name": ..., "parameters": {...}}` as the whole turn or after `<|python_tag|>`, and joins several calls
with `;`.
"""

import json
import re
from collections.abc import Iterable
from typing import Literal, TypeAlias

from scaffolding.types.base import escape_surrogates
from scaffolding.types.prompt import ToolCall

ToolCallFormat: TypeAlias = Literal["hermes", "llama"]

OPEN, CLOSE, PYTHON_TAG, THINK, END_THINK = "<tool_call>", "</tool_call>", "<|python_tag|>", "<think>", "</think>"
MARKERS = OPEN, CLOSE, PYTHON_TAG, THINK, END_THINK
# This byte never occurs in UTF-8. It prefixes a marker that is a special token, and so must not appear in the text.
SPECIAL = b"\xff"

_MARKER = re.compile(b"(\xff?)(" + b"|".join(re.escape(marker.encode()) for marker in MARKERS) + b")")
_MAX_MARKER_LENGTH = max(map(len, MARKERS))
_BALANCED_QUOTES = re.compile(rb'(?:[^"]|"(?:[^"\\]|\\.)*+")*+')  # Matches text that does not end inside a JSON string.
_SPACE = re.compile(rb"\s+")
_BARE_CALL_STARTS = b'{"name":"', b'{"type":"function","name":"'
_BARE_CALL_NAME = re.compile(rb'\{(?:"type":"function",)?"name":"[^"]{0,128}(.*)', re.DOTALL)
_ARGUMENT_KEYS = b'","parameters"', b'","arguments"'
_MEMBER = re.compile(r'\s*[{,]\s*"(\w+)"\s*:\s*')
_NAME = re.compile(r"""["']name["']\s*:\s*["']([^"'\\]{1,128})["']""")
_CALL_SEPARATOR = re.compile(r"[\s;,]*")
_JSON = json.JSONDecoder()


class ToolCallParser:
    """Parses one turn incrementally. Bytes that might be the start of a tool call are held back.

    With `reasoning`, the turn starts inside a reasoning block, where calls do not count. With `leading`, only calls at
    the start of the turn count, because structured output may quote a marker in a JSON string.
    """

    def __init__(self, dialect: ToolCallFormat, *, reasoning: bool = False, leading: bool = False) -> None:
        self._dialect = dialect
        self._opener = OPEN if dialect == "hermes" else PYTHON_TAG
        self._leading = leading
        # "start" is before any content, and "after" follows a closed call. "plain" is text in which no call can begin
        # any more, because of `leading`.
        self._state: Literal["start", "text", "reasoning", "call", "after", "plain"]
        self._state = "reasoning" if reasoning else "start"
        # Unparsed bytes. A bytearray drops its start without copying, which matters when a whole turn arrives at once.
        self._held = bytearray()
        self._open_string_at = 0  # The open call's length when it last ended inside a string, or 0.
        self._emitted = 0  # How many bytes of `_held` the caller already has as text.
        self._bodies: list[bytearray] = []

    def push(self, data: bytes) -> bytes:
        """Parse more bytes, and return the text that they add."""
        self._held += data
        text = bytearray()
        while self._held and (more := self._advance()) is not None:
            text += more
        return self._skip_emitted(bytes(text))

    def mark_held_as_emitted(self) -> None:
        """Call this after pushing a prefix whose text the caller already has, so that held bytes are not repeated."""
        self._emitted = 0 if self._state == "call" else len(self._held)

    def flush(self) -> bytes:
        """End the turn, and return the held bytes that did not start a call."""
        held = self._take(len(self._held))
        if self._state != "call":
            return self._skip_emitted(_MARKER.sub(lambda marker: b"" if marker[1] else marker[0], held))
        self._bodies[-1] += held
        return b""

    def calls(self) -> list[ToolCall]:
        """The calls so far, without ids. Malformed and unclosed calls are included, so that the model can be told."""
        bodies = [body.decode(errors="replace").strip() for body in self._bodies]
        if self._dialect == "llama":
            return [_parse_call(each) for body in bodies for each in _split_objects(body)]
        return [_parse_call(body.removesuffix(CLOSE).strip()) for body in bodies]

    def _advance(self) -> bytes | None:
        """Consume one marker or one run of content from `_held`. Return its text, or None if more bytes are needed."""
        if self._state in ("start", "after") and (blank := _SPACE.match(self._held)):
            space = self._take(blank.end())
            return space if self._state == "start" else b""
        if self._state in ("start", "after") and self._dialect == "llama" and self._held.startswith(b"{"):
            if (is_call := _begins_bare_call(bytes(self._held[:512]))) is None:
                return None
            if is_call:
                self._start_call()
                return b""
        marker = _MARKER.search(self._held)
        if length := marker.start() if marker else len(self._held) - self._partial_marker_length():
            return self._on_content(self._take(length))
        if not marker:
            return None
        taken = self._take(marker.end())
        return self._on_marker(taken.removeprefix(SPECIAL).decode(), b"" if taken.startswith(SPECIAL) else taken)

    def _on_content(self, data: bytes) -> bytes:
        if self._state == "call":
            self._bodies[-1] += data
            return b""
        if self._state in ("start", "after"):
            self._state = "plain" if self._leading else "text"
        return data

    def _on_marker(self, marker: str, text: bytes) -> bytes:
        """Change state at a marker. `text` is the marker as output, which is empty for a special token."""
        if self._state == "call":
            if marker in (CLOSE, self._opener) and not (text and self._in_string()):
                if marker == CLOSE:
                    self._state = "after"
                else:
                    self._start_call()
                return b""
        elif self._state == "reasoning":
            if marker == END_THINK:
                self._state = "start"
        elif self._state != "plain" and marker == self._opener:
            self._start_call()
            return b""
        elif marker == THINK and not self._leading:
            self._state = "reasoning"
        else:
            return self._on_content(text)
        return self._on_content(text) if self._state == "call" else text

    def _in_string(self) -> bool:
        """Whether the open call ends inside a JSON string. Scanning resumes at `_open_string_at`, to stay linear.

        A JSON string cannot span lines, so a closing quote that the model forgot does not swallow the later calls.
        """
        body = self._bodies[-1]
        unread = (b'"' if self._open_string_at else b"") + bytes(body[self._open_string_at :])
        self._open_string_at = 0 if _BALANCED_QUOTES.fullmatch(unread.rpartition(b"\n")[2]) else len(body)
        return bool(self._open_string_at)

    def _start_call(self) -> None:
        self._state, self._emitted, self._open_string_at = "call", 0, 0
        self._bodies.append(bytearray())

    def _take(self, length: int) -> bytes:
        taken = bytes(self._held[:length])
        del self._held[:length]
        return taken

    def _partial_marker_length(self) -> int:
        """The length of the suffix of `_held` that could grow into a marker that matters in the current state."""
        at = self._held.rfind(b"<", -_MAX_MARKER_LENGTH)
        if at < 0 or self._state == "plain":
            return 0
        end = self._held[at:]
        awaited = {"call": (CLOSE, self._opener), "reasoning": (END_THINK,)}.get(self._state, (self._opener, THINK))
        return len(end) if any(marker.encode().startswith(end) for marker in awaited) else 0

    def _skip_emitted(self, text: bytes) -> bytes:
        skipped, self._emitted = self._emitted, max(0, self._emitted - len(text))
        return text[skipped:]


def format_calls(calls: Iterable[ToolCall], dialect: ToolCallFormat) -> str:
    """Write calls as the model would. Their arguments are copied verbatim, even if they are malformed."""
    key = "arguments" if dialect == "hermes" else "parameters"
    objects = [f'{{"name": {json.dumps(call.name, ensure_ascii=False)}, "{key}": {call.arguments}}}' for call in calls]
    return "\n".join(f"{OPEN}\n{each}\n{CLOSE}" for each in objects) if dialect == "hermes" else "; ".join(objects)


def _begins_bare_call(data: bytes) -> bool | None:
    """Whether JSON without a marker is a Llama tool call or an answer. None means that more bytes are needed."""
    without_spaces = b"".join(data[:512].split())
    if named := _BARE_CALL_NAME.match(without_spaces):
        if named[1].startswith(_ARGUMENT_KEYS):
            return True
        possible = any(key.startswith(named[1]) for key in _ARGUMENT_KEYS)
    else:
        possible = any(head.startswith(without_spaces) for head in _BARE_CALL_STARTS)
    return None if possible and len(data) < 512 else False


def _split_objects(text: str) -> list[str]:
    """Split `text` into consecutive JSON objects. Any remainder that does not parse is the last item."""
    found, at = [], 0
    while text.startswith("{", at) and (value := _decode_value(text, at)):
        found.append(text[at : value[1]])
        at = separator.end() if (separator := _CALL_SEPARATOR.match(text, value[1])) else value[1]
    return found if found and at == len(text) else [*found, text[at:]]


def _decode_value(text: str, at: int) -> tuple[object, int] | None:
    try:
        return _JSON.raw_decode(text, at)
    except (ValueError, RecursionError):
        return None


def _parse_call(body: str) -> ToolCall:
    """Parse one member at a time, which keeps the arguments verbatim and recovers what it can from malformed JSON."""
    name, arguments, at = None, None, 0
    while member := _MEMBER.match(body, at):
        is_arguments, start = member[1] in ("arguments", "parameters"), member.end()
        if (value := _decode_value(body, start)) is None:
            arguments = body[start:].removesuffix("}") or body if is_arguments else arguments
            break
        content, at = value
        if is_arguments:
            # Some models write the arguments as a JSON string.
            arguments = content if isinstance(content, str) else body[start:at]
        elif member[1] == "name" and isinstance(content, str):
            name = content
    if arguments is None:
        arguments = "{}" if name is not None and body[at:].strip() == "}" else body
    if name is None:
        name = guess[1] if (guess := _NAME.search(body)) else ""
    # A JSON escape can produce a lone surrogate, which could not be encoded as UTF-8 later.
    return ToolCall(name=escape_surrogates(name), arguments=escape_surrogates(arguments))
