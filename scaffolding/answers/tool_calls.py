"""Tool calls as an answer."""

from collections.abc import Sequence

from scaffolding.answers.json_values import parsed, spelt
from scaffolding.types.prompt import ToolCall

IN_WORDS = "(text)"  # the answer that all replies share which neither call a tool nor state an answer
_OPENING = '{"tool_calls":['


def answer_of_calls(calls: Sequence[ToolCall]) -> str | None:
    """Ids and the calls' order do not count. Malformed arguments abstain."""
    try:
        spellings = [spelt({"name": call.name, "arguments": parsed(call.arguments)}) for call in calls]
    except ValueError:
        return None
    return f"{_OPENING}{','.join(sorted(spellings))}]}}"


def is_literal(answer: str) -> bool:
    """Whether it is one of the answers above, which equal only themselves."""
    return answer == IN_WORDS or answer.startswith(_OPENING)
