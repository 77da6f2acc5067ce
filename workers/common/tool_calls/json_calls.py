"""Reads a call that is one JSON object with a name and arguments, and finds where JSON ends as it is streamed."""

import json
import re

from scaffolding.types.prompt import ToolCall
from scaffolding.workers.common.tool_calls.values import tool_call

_MEMBER = re.compile(r'\s*[{,]\s*"(\w+)"\s*:\s*')
_NAME = re.compile(r"""["']name["']\s*:\s*["']([^"'\\]{1,128})["']""")
_SIGNIFICANT = re.compile(rb'["\\{}\n]')
_JSON = json.JSONDecoder()


def read_json_call(body: str) -> ToolCall:
    """Parse one member at a time, which keeps the arguments verbatim and recovers what it can from malformed JSON."""
    name, arguments, call_id, at = None, None, "", 0
    while member := _MEMBER.match(body, at):
        is_arguments, start = member[1] in ("arguments", "parameters"), member.end()
        try:
            content, at = _JSON.raw_decode(body, start)
        except (ValueError, RecursionError):
            arguments = body[start:].removesuffix("}") or body if is_arguments else arguments
            break
        if is_arguments:
            # Some models write the arguments as a JSON string.
            arguments = content if isinstance(content, str) else body[start:at]
        elif member[1] == "name" and isinstance(content, str):
            name = content
        elif member[1] == "id" and isinstance(content, str):
            call_id = content
    if arguments is None:
        arguments = "{}" if name is not None and body[at:].strip() == "}" else body
    if name is None:
        name = guess[1] if (guess := _NAME.search(body)) else ""
    return tool_call(name, arguments, call_id)


class JsonScanner:
    """Follows the strings and braces of JSON that arrives in pieces.

    A JSON string cannot span lines, so a closing quote that the model forgot does not swallow the later calls.
    """

    def __init__(self) -> None:
        self.in_string = False
        self._depth = 0
        self._escaped = -1  # the index, in the next piece, of a byte that follows a backslash

    def scan(self, data: bytes | bytearray, length: int, *, to_object_end: bool) -> int | None:
        """Read `data[:length]`. With `to_object_end`, stop after the outermost object, and return that index."""
        for match in _SIGNIFICANT.finditer(data, 0, length):
            byte, at = match[0], match.start()
            if byte == b"\n":
                self.in_string = False
            elif at == self._escaped:
                continue
            elif byte == b'"':
                self.in_string = not self.in_string
            elif self.in_string:
                self._escaped = at + 1 if byte == b"\\" else -1
            elif byte == b"{":
                self._depth += 1
            elif byte == b"}":
                self._depth -= 1
                if to_object_end and not self._depth:
                    return at + 1
        self._escaped -= length
        return None
