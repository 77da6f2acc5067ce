"""Tool calls and tool results as the message fields that chat templates read."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from scaffolding.types.prompt import Message, ToolCall


def with_tool_fields(messages: Iterable[Message]) -> Iterator[tuple[Message, dict[str, Any]]]:
    """Each message, with the fields that its calls or its result add to its role and content."""
    unanswered: list[ToolCall] = []  # of the latest turn with calls
    for message in messages:
        fields: dict[str, Any] = {}
        if message.role == "tool" and (call := take_answered(unanswered, message)):
            fields["name"] = call.name
        if message.tool_calls:
            unanswered = list(message.tool_calls)
            fields["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": parsed_arguments(call)},
                }
                for call in message.tool_calls
            ]
        if message.tool_call_id is not None:
            fields["tool_call_id"] = message.tool_call_id
        yield message, fields


def take_answered(unanswered: list[ToolCall], result: Message) -> ToolCall | None:
    """Remove and return the call that `result` answers: the one with its id, or else the first."""
    at = next((at for at, call in enumerate(unanswered) if call.id == result.tool_call_id), 0)
    return unanswered.pop(at) if unanswered else None


def parsed_arguments(call: ToolCall) -> object:
    """Return a call's arguments as the dict that templates expect, or as the raw text if they are no JSON object."""
    try:
        arguments = json.loads(call.arguments)
        json.dumps(arguments, ensure_ascii=False).encode()  # This raises if a JSON escape made a lone surrogate.
    except (ValueError, RecursionError):
        return call.arguments
    return arguments if isinstance(arguments, dict) else call.arguments
