"""A turn's tool calls as a canonical string, so that a vote can compare calls as it compares answers."""

from collections.abc import Sequence

from scaffolding.answers.json_values import canonical_json, parse_json
from scaffolding.types.prompt import ToolCall

TEXT_REPLY = "(text)"  # The shared answer of every reply that neither calls a tool nor states an answer.
_PREFIX = '{"tool_calls":['


def answer_of_calls(calls: Sequence[ToolCall]) -> str | None:
    """The calls as canonical JSON, ignoring their ids and order. It is None if any arguments are malformed."""
    try:
        serialized = [canonical_json({"name": call.name, "arguments": parse_json(call.arguments)}) for call in calls]
    except ValueError:
        return None
    return f"{_PREFIX}{','.join(sorted(serialized))}]}}"


def is_literal(answer: str) -> bool:
    """Whether `answer` is `TEXT_REPLY` or came from `answer_of_calls`. Such answers are compared as exact strings."""
    return answer == TEXT_REPLY or answer.startswith(_PREFIX)
