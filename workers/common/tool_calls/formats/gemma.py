"""Gemma 4's format: `call:name{key:value}`, where a delimiter of its own stands around strings."""

import json
import re

from scaffolding.types.prompt import ToolCall
from scaffolding.workers.common.tool_calls.call_format import CallFormat, DelimitedArguments, Schemas
from scaffolding.workers.common.tool_calls.values import PYTHON_WORDS, normalized_json, tool_call

_DELIMITER = '<|"|>'
# A JSON string, a bare key or a Python word. An unclosed string runs to the end, so that no quote is scanned twice.
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"?|(?<=[{,])([^{}\[\],"]+):|True|False|None', re.DOTALL)


def _read(body: str, _: Schemas) -> list[ToolCall]:
    name, brace, rest = body.strip().removeprefix("call:").partition("{")
    parts = (brace + rest or "{}").split(_DELIMITER)  # Odd indices hold strings.
    as_json = "".join(json.dumps(part) if at % 2 else _TOKEN.sub(_json_token, part) for at, part in enumerate(parts))
    parsed = normalized_json(as_json)
    return [tool_call(name.strip(), parsed[1] if parsed else brace + rest)]


def _json_token(token: re.Match[str]) -> str:
    return json.dumps(token[1].strip()) + ":" if token[1] else PYTHON_WORDS.get(token[0], token[0])


GEMMA = CallFormat(
    layouts=("<|tool_call>call:$name$arguments<tool_call|>",),
    separator="",
    arguments=DelimitedArguments(_DELIMITER),
    openers=("<|tool_call>",),
    closers=("<tool_call|>",),
    turn_enders=("<|tool_response>",),
    inner_markers=(_DELIMITER,),
    ends_in_value=lambda data, inside: inside != bool(data.count(_DELIMITER.encode()) % 2),
    read=_read,
)
