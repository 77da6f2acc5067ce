"""Turns arguments that a model wrote as bare text into JSON, with the types that the tool's schema gives them."""

import json
import re
from collections.abc import Mapping
from typing import Any

from scaffolding.types.base import escape_surrogates
from scaffolding.types.prompt import ToolCall
from scaffolding.workers.common.tool_calls.schemas import JSON_TYPES, alternatives, member_schema

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
# An unclosed string runs to the end, so that no quote is scanned twice.
_PYTHON_TOKEN = re.compile(r"""(["'])((?:(?!\1)[^\\]|\\.)*+)(\1?)|True|False|None""", re.DOTALL)
_PYTHON_ESCAPE = re.compile(r'\\(?:x([0-9a-f]{2})|U(000[0-9a-f]{5}|0010[0-9a-f]{4})|.)|"', re.DOTALL)
_PADDED_INTEGER = re.compile(r"[-+]?[0-9]{1,100}")


def tool_call(name: str, arguments: str, call_id: str = "") -> ToolCall:
    # A JSON escape can produce a lone surrogate, which could not be encoded as UTF-8 later.
    return ToolCall(id=escape_surrogates(call_id), name=escape_surrogates(name), arguments=escape_surrogates(arguments))


def typed_call(name: str, texts: Mapping[str, str], parameters: object) -> ToolCall:
    """The call whose arguments were written as `texts`. `parameters` is its tool's schema, or None."""
    objects = alternatives(parameters, parameters)
    members = []
    for key, text in texts.items():
        listing = [each for each in objects if key in (each.get("properties") or ())] or objects
        branches = alternatives({"anyOf": [member_schema(each, key) for each in listing]}, parameters)
        members.append(f"{_string(key)}: {_as_json(text, branches)}")
    return tool_call(name, "{" + ", ".join(members) + "}")


def normalized_json(text: str) -> tuple[object, str] | None:
    """The value of a JSON text, and that value as `json.dumps` writes it. None if it is not JSON."""
    try:
        value = json.loads(text, strict=False)
        return value, json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (ValueError, RecursionError):
        return None


def _as_json(text: str, branches: list[dict[str, Any]]) -> str:
    """Text that fits none of the schema's types stays a string, so that the tool can say what is wrong with it."""
    types = {branch.get("type") for branch in branches}
    types |= {"integer"} if "number" in types else set()
    if types == {"string"} or any(text in branch.get("enum", ()) for branch in branches):
        return _string(text)
    bare = text.strip()
    if "integer" in types and "string" not in types and _PADDED_INTEGER.fullmatch(bare):
        return str(int(bare))
    parsed = normalized_json(bare) or normalized_json(_PYTHON_TOKEN.sub(_json_token, bare))
    if parsed is None or isinstance(parsed[0], str):
        return _string(text)
    return parsed[1] if "string" not in types or JSON_TYPES[type(parsed[0])] in types else _string(text)


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json_token(token: re.Match[str]) -> str:
    """A string or a word of a Python literal, as templates that print values teach them, in JSON's spelling."""
    if not token[1]:
        return PYTHON_WORDS[token[0]]
    return '"' + _PYTHON_ESCAPE.sub(_json_escape, token[2]) + ('"' if token[3] else "")


def _json_escape(escape: re.Match[str]) -> str:
    if code := escape[1] or escape[2]:
        return _string(chr(int(code, 16)))[1:-1]
    return {'"': '\\"', "\\'": "'"}.get(escape[0], escape[0])
