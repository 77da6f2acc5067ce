"""GLM's format: the tool's name, and then tags around each key and each value, which is bare text."""

import re
from dataclasses import replace

from scaffolding.types.prompt import ToolCall
from scaffolding.workers.common.tool_calls.call_format import CallFormat, Schemas, TaggedArguments
from scaffolding.workers.common.tool_calls.json_calls import read_json_call
from scaffolding.workers.common.tool_calls.tagged_values import TaggedValues
from scaffolding.workers.common.tool_calls.values import tool_call, typed_call

_NAME = re.compile(r"\s*+([^\s<{(]++)")
_VALUES = TaggedValues("<arg_key>", r"([^<]*+)</arg_key>\s*+<arg_value>", "</arg_value>")


def _read(body: str, schemas: Schemas) -> list[ToolCall]:
    if not (name := _NAME.match(body)):
        return [read_json_call(body.strip())]
    texts, end = _VALUES.split(body, name.end())
    if body[end:].strip():
        return [tool_call(name[1], body[name.end() :].strip())]
    return [typed_call(name[1], texts, schemas.get(name[1]))]


def _ends_in_value(data: bytes, inside: bool) -> bool:
    opened, closed = data.rfind(b"<arg_value>"), data.rfind(b"</arg_value>")
    return inside if opened == closed else opened > closed


GLM = CallFormat(  # from GLM-4.7 on
    layouts=("<tool_call>$name$arguments</tool_call>",),
    separator="",
    arguments=TaggedArguments("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    openers=("<tool_call>",),
    closers=("</tool_call>",),
    turn_enders=("<|observation|>",),
    inner_markers=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ends_in_value=_ends_in_value,
    read=_read,
)
GLM_4_5 = replace(
    GLM,
    layouts=("<tool_call>$name\n$arguments</tool_call>",),
    separator="\n",
    arguments=TaggedArguments("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
)
