"""gpt-oss's format: a message to a function. Its header names the recipient before or after the channel."""

import re

from scaffolding.types.prompt import ToolCall
from scaffolding.workers.common.tool_calls.call_format import CallFormat, Schemas
from scaffolding.workers.common.tool_calls.values import tool_call

_START = "<|start|>assistant"
# Functions belong in the commentary channel, but the model sometimes calls one from the analysis channel.
_CHANNELS = "<|channel|>commentary to=", "<|channel|>analysis to="
_RECIPIENT = re.compile(r"(?:functions\.)?([^\s<{]*)")


def _read(body: str, _: Schemas) -> list[ToolCall]:
    header, _message, arguments = body.partition("<|message|>")
    recipient = _RECIPIENT.match(header)
    return [tool_call(recipient[1] if recipient else "", arguments.strip() or "{}")]


HARMONY_CALLS = CallFormat(
    # `<|call|>` follows. It is one of the model's end tokens.
    layouts=(
        " to=functions.$name<|channel|>commentary json<|message|>$arguments",
        " to=functions.$name<|channel|>commentary <|constrain|>json<|message|>$arguments",
        "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
        "<|channel|>commentary to=functions.$name json<|message|>$arguments",
    ),
    separator=None,
    message_start=_START,
    openers=(f"{_START} to=", *_CHANNELS, *(_START + channel for channel in _CHANNELS)),
    first_openers=(" to=", "to=functions."),
    closers=("<|call|>", "<|end|>"),
    ends_with_json=True,
    turn_enders=("<|call|>",),
    inner_markers=("<|constrain|>",),
    read=_read,
)
