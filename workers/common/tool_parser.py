"""Tool calls as models write them: taking their markup out of a turn, and reading it.

Hermes and Qwen: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, any number of times.
Llama 3: `{"name": ..., "parameters": {...}}` as the whole turn, or after `<|python_tag|>`; several are joined by `;`.
"""

import json
import re
from collections.abc import Iterable
from typing import Literal, TypeAlias

from scaffolding.types.base import encodable
from scaffolding.types.prompt import ToolCall

Dialect: TypeAlias = Literal["hermes", "llama"]

OPEN, CLOSE, PYTHON_TAG, THINK, END_THINK = "<tool_call>", "</tool_call>", "<|python_tag|>", "<think>", "</think>"
MARKERS = OPEN, CLOSE, PYTHON_TAG, THINK, END_THINK
SPECIAL = b"\xff"  # in no UTF-8 text; it goes before a marker that is a special token, and so has no text

_MARKER = re.compile(b"(\xff?)(" + b"|".join(re.escape(marker.encode()) for marker in MARKERS) + b")")
_LONGEST_MARKER = max(map(len, MARKERS))
_CLOSED = re.compile(rb'(?:[^"]|"(?:[^"\\]|\\.)*+")*+')  # text that leaves no string open
_SPACE = re.compile(rb"\s+")
_HEADS = b'{"name":"', b'{"type":"function","name":"'
_NAMED = re.compile(rb'\{(?:"type":"function",)?"name":"[^"]{0,128}(.*)', re.DOTALL)
_KEYS = b'","parameters"', b'","arguments"'
_MEMBER = re.compile(r'\s*[{,]\s*"(\w+)"\s*:\s*')
_NAME = re.compile(r"""["']name["']\s*:\s*["']([^"'\\]{1,128})["']""")
_JOINT = re.compile(r"[\s;,]*")
_JSON = json.JSONDecoder()


class ToolCallParser:
    """Splits a turn, as its bytes arrive, into text and calls. Bytes that may begin a call are held back.

    With `leading`, a turn that has begun with text is all text, as a grammar's JSON may quote a marker.
    """

    def __init__(self, dialect: Dialect, *, reasoning: bool = False, leading: bool = False) -> None:
        self._dialect = dialect
        self._opener = OPEN if dialect == "hermes" else PYTHON_TAG
        self._leading = leading
        self._state: Literal["start", "text", "reasoning", "call", "after", "plain"]
        self._state = "reasoning" if reasoning else "start"
        self._held = bytearray()  # whose start is dropped without a copy, as a client may send a whole turn at once
        self._quoted = 0  # the length of the open call when it was last found to end inside a string
        self._shown = 0  # how much of `_held` the turn's text has already
        self._bodies: list[bytearray] = []

    def push(self, data: bytes) -> bytes:
        """The text that `data` adds."""
        self._held += data
        text = bytearray()
        while self._held and (more := self._advance()) is not None:
            text += more
        return self._not_yet_shown(bytes(text))

    def mark_held_as_emitted(self) -> None:
        """After a prefix whose text has all of its bytes."""
        self._shown = 0 if self._state == "call" else len(self._held)

    def flush(self) -> bytes:
        """At the turn's end: what was held back, and began no call."""
        held = self._take(len(self._held))
        if self._state != "call":
            return self._not_yet_shown(_MARKER.sub(lambda marker: b"" if marker[1] else marker[0], held))
        self._bodies[-1] += held
        return b""

    def calls(self) -> list[ToolCall]:
        """They have no ids yet. One that is malformed or left open counts too, so that the model can be told."""
        bodies = [body.decode(errors="replace").strip() for body in self._bodies]
        if self._dialect == "llama":
            return [_call(each) for body in bodies for each in _objects(body)]
        return [_call(body.removesuffix(CLOSE).strip()) for body in bodies]

    def _advance(self) -> bytes | None:
        """Take one step through `_held`, and return the text of it, or None if more bytes must come first."""
        if self._state in ("start", "after") and (blank := _SPACE.match(self._held)):
            space = self._take(blank.end())
            return space if self._state == "start" else b""
        if self._state in ("start", "after") and self._dialect == "llama" and self._held.startswith(b"{"):
            if (is_call := _begins_bare_call(bytes(self._held[:512]))) is None:
                return None
            if is_call:
                self._open()
                return b""
        marker = _MARKER.search(self._held)
        if length := marker.start() if marker else len(self._held) - self._unfinished_marker():
            return self._content(self._take(length))
        if not marker:
            return None
        taken = self._take(marker.end())
        return self._marker(taken.removeprefix(SPECIAL).decode(), b"" if taken.startswith(SPECIAL) else taken)

    def _content(self, data: bytes) -> bytes:
        if self._state == "call":
            self._bodies[-1] += data
            return b""
        if self._state in ("start", "after"):
            self._state = "plain" if self._leading else "text"
        return data

    def _marker(self, marker: str, text: bytes) -> bytes:
        if self._state == "call":
            if marker in (CLOSE, self._opener) and not (text and self._in_string()):
                if marker == CLOSE:
                    self._state = "after"
                else:
                    self._open()
                return b""
        elif self._state == "reasoning":
            if marker == END_THINK:
                self._state = "start"
        elif self._state != "plain" and marker == self._opener:
            self._open()
            return b""
        elif marker == THINK and not self._leading:
            self._state = "reasoning"
        else:
            return self._content(text)
        return self._content(text) if self._state == "call" else text

    def _in_string(self) -> bool:
        """No JSON string spans lines, so a quote that the model forgot does not swallow the calls after it."""
        body = self._bodies[-1]
        unread = (b'"' if self._quoted else b"") + bytes(body[self._quoted :])
        self._quoted = 0 if _CLOSED.fullmatch(unread.rpartition(b"\n")[2]) else len(body)
        return bool(self._quoted)

    def _open(self) -> None:
        self._state, self._shown, self._quoted = "call", 0, 0
        self._bodies.append(bytearray())

    def _take(self, length: int) -> bytes:
        taken = bytes(self._held[:length])
        del self._held[:length]
        return taken

    def _unfinished_marker(self) -> int:
        """The length of the end of `_held` that more bytes could make into a marker that matters here."""
        at = self._held.rfind(b"<", -_LONGEST_MARKER)
        if at < 0 or self._state == "plain":
            return 0
        end = self._held[at:]
        awaited = {"call": (CLOSE, self._opener), "reasoning": (END_THINK,)}.get(self._state, (self._opener, THINK))
        return len(end) if any(marker.encode().startswith(end) for marker in awaited) else 0

    def _not_yet_shown(self, text: bytes) -> bytes:
        skipped, self._shown = self._shown, max(0, self._shown - len(text))
        return text[skipped:]


def written(calls: Iterable[ToolCall], dialect: Dialect) -> str:
    """As a model would write them. Arguments stay as they are, so malformed ones too."""
    key = "arguments" if dialect == "hermes" else "parameters"
    objects = [f'{{"name": {json.dumps(call.name, ensure_ascii=False)}, "{key}": {call.arguments}}}' for call in calls]
    return "\n".join(f"{OPEN}\n{each}\n{CLOSE}" for each in objects) if dialect == "hermes" else "; ".join(objects)


def _begins_bare_call(data: bytes) -> bool | None:
    """None while it is too early to tell a call from an answer in JSON."""
    squeezed = b"".join(data[:512].split())
    if named := _NAMED.match(squeezed):
        if named[1].startswith(_KEYS):
            return True
        possible = any(key.startswith(named[1]) for key in _KEYS)
    else:
        possible = any(head.startswith(squeezed) for head in _HEADS)
    return None if possible and len(data) < 512 else False


def _objects(text: str) -> list[str]:
    """The JSON values that follow each other in `text`, and then whatever is left."""
    found, at = [], 0
    while text.startswith("{", at) and (value := _value(text, at)):
        found.append(text[at : value[1]])
        at = joint.end() if (joint := _JOINT.match(text, value[1])) else value[1]
    return found if found and at == len(text) else [*found, text[at:]]


def _value(text: str, at: int) -> tuple[object, int] | None:
    try:
        return _JSON.raw_decode(text, at)
    except (ValueError, RecursionError):
        return None


def _call(body: str) -> ToolCall:
    """Read member by member, which keeps the arguments as they were written, and as much as is sound of the rest."""
    name, arguments, at = None, None, 0
    while member := _MEMBER.match(body, at):
        is_arguments, start = member[1] in ("arguments", "parameters"), member.end()
        if (value := _value(body, start)) is None:
            arguments = body[start:].removesuffix("}") or body if is_arguments else arguments
            break
        content, at = value
        if is_arguments:
            arguments = content if isinstance(content, str) else body[start:at]  # some models quote the whole object
        elif member[1] == "name" and isinstance(content, str):
            name = content
    if arguments is None:
        arguments = "{}" if name is not None and body[at:].strip() == "}" else body
    if name is None:
        name = guess[1] if (guess := _NAME.search(body)) else ""
    # A JSON escape can spell half a surrogate pair, which no later step could encode.
    return ToolCall(name=encodable(name), arguments=encodable(arguments))
