"""Mistral's formats: `[TOOL_CALLS]` before each `name[ARGS]{...}`, or, in older models, before one JSON list."""

import re
from dataclasses import replace

from scaffolding.types.prompt import ToolCall
from scaffolding.workers.common.tool_calls.call_format import CallFormat, Schemas
from scaffolding.workers.common.tool_calls.json_calls import read_json_call
from scaffolding.workers.common.tool_calls.values import tool_call

_HEAD = re.compile(r"([^\s\[{]++)\s*+(?:\[CALL_ID\]([^\[{]*+))?(?:\[ARGS\])?")


def _read(body: str, _: Schemas) -> list[ToolCall]:
    body = body.strip()
    if head := _HEAD.match(body):
        return [tool_call(head[1], body[head.end() :].strip() or "{}", head[2] or "")]
    return [read_json_call(body.removeprefix("[").removesuffix("]").strip())]


MISTRAL = CallFormat(
    layouts=("[TOOL_CALLS]$name$id[ARGS]$arguments",),
    separator="",
    id_layout="[CALL_ID]$id",
    openers=("[TOOL_CALLS]",),
    inner_markers=("[CALL_ID]", "[ARGS]"),
    ends_with_json=True,
    list_marks=",]",
    read=_read,
)
MISTRAL_NEMO = replace(
    MISTRAL,
    layouts=('{"name": "$name", "arguments": $arguments$id}',),
    separator=", ",
    id_layout=', "id": "$id"',
    before_calls="[TOOL_CALLS][",
    after_calls="]",
)
MISTRAL_7B = replace(MISTRAL_NEMO, before_calls="[TOOL_CALLS] [")
