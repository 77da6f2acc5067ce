"""Qwen3-Coder's format, which Qwen3.5 and Nemotron 3 use too: XML-like tags around values that are bare text."""

import re

from scaffolding.types.prompt import ToolCall
from scaffolding.workers.common.tool_calls.call_format import CallFormat, Schemas, TaggedArguments, Unmarked
from scaffolding.workers.common.tool_calls.json_calls import read_json_call
from scaffolding.workers.common.tool_calls.tagged_values import TaggedValues
from scaffolding.workers.common.tool_calls.values import tool_call, typed_call

_FUNCTION = re.compile(r"\s*+<function=([^<>\n]*+)>?")
_FUNCTION_END = re.compile(r"\s*+(</function>|\Z)")
_VALUES = TaggedValues("<parameter=", r"([^>\n]*+)>", "</parameter>", last="</function>")


def _read(body: str, schemas: Schemas) -> list[ToolCall]:
    calls: list[ToolCall] = []
    at = 0
    while function := _FUNCTION.match(body, at):
        name = function[1].strip()
        texts, at = _VALUES.split(body, function.end())
        if not (end := _FUNCTION_END.match(body, at)):
            return [*calls, tool_call(name, body[function.end() :].strip().removesuffix("</function>").strip())]
        # One line break on each side of a value belongs to the tags.
        values = {key: text.removeprefix("\n").removesuffix("\n") for key, text in texts.items()}
        calls.append(typed_call(name, values, schemas.get(name)))
        at = end.end()
    return calls or [read_json_call(body.strip())]  # These models sometimes fall back to the Hermes format.


def _ends_in_value(data: bytes, inside: bool) -> bool:
    opened, closed = data.rfind(b"<parameter="), data.rfind(b"</parameter>")
    return (inside if opened == closed else opened > closed) and not data.rstrip().endswith(b"</function>")


def _begins_call(data: bytes, _: bool, schemas: Schemas) -> bool | None:
    """These models sometimes leave out `<tool_call>`. The name of a tool tells that from a mention of the tag."""
    name, closed, _rest = data.removeprefix(b"<function=").decode(errors="replace").partition(">")
    if closed:
        return name in schemas
    return None if any(each.startswith(name) for each in schemas) else False


QWEN_CODER = CallFormat(
    layouts=("<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",),
    separator="\n",
    arguments=TaggedArguments("<parameter=", ">\n", "\n</parameter>\n"),
    openers=("<tool_call>",),
    closers=("</tool_call>",),
    inner_markers=("<function=", "</function>", "<parameter=", "</parameter>"),
    unmarked=Unmarked("<function=", ".*<function=.*", _begins_call),
    ends_in_value=_ends_in_value,
    read=_read,
)
