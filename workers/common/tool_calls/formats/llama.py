"""Llama 3's format: a JSON object as the whole turn or after `<|python_tag|>`. A model may join several with `;`."""

import re

from scaffolding.workers.common.tool_calls.call_format import CallFormat, Schemas, Unmarked
from scaffolding.workers.common.tool_calls.json_calls import read_json_call

_STARTS = b'{"name":"', b'{"type":"function","name":"'
_NAME = re.compile(rb'\{(?:"type":"function",)?"name":"[^"]{0,128}(.*)', re.DOTALL)
_ARGUMENT_KEYS = b'","parameters"', b'","arguments"'


def _begins_call(data: bytes, leads: bool, _: Schemas) -> bool | None:
    """Whether JSON without a marker is a call or an answer."""
    if not leads:
        return False
    without_spaces = b"".join(data.split())
    if named := _NAME.match(without_spaces):
        if named[1].startswith(_ARGUMENT_KEYS):
            return True
        possible = any(key.startswith(named[1]) for key in _ARGUMENT_KEYS)
    else:
        possible = any(head.startswith(without_spaces) for head in _STARTS)
    return None if possible else False


LLAMA = CallFormat(
    layouts=('{"name": "$name", "parameters": $arguments}',),
    separator=None,
    openers=("<|python_tag|>",),
    unmarked=Unmarked("{", r'\s*\{.*"(parameters|arguments)".*', _begins_call),
    ends_with_json=True,
    list_marks=";,",
    read=lambda body, _: [read_json_call(body.strip())],
)
