"""Reads a server's refusal of a request: which field it objects to, or how many new tokens it has room for."""

import re
from collections.abc import Iterable

# pydantic's errors go on to quote the whole request, in which every field is named.
_QUOTED_REQUEST = re.compile(r"""['"]input['"]:|input_value=""")
_OBJECTION = re.compile(
    r"support|allow|permit|deprecated|invalid|unknown|unrecogni[sz]ed|not (?:enabled|available)|\bonly\b|\bmust\b",
    re.IGNORECASE,
)

_COUNT = r"\d{1,9}"
# Refusals of `max_tokens` that give the limit, and the prompt's length if that counts against the limit.
_ROOM = [
    re.compile(pattern)
    for pattern in (
        # SGLang, OpenAI and older vLLM.
        rf"context length (?:of|is) (?P<limit>{_COUNT}) tokens.*?\b(?P<prompt>{_COUNT}) "
        r"(?:tokens from the input|in the messages|in (?:your|the) prompt)",
        rf"supports at most (?P<limit>{_COUNT}) completion tokens",  # SGLang and OpenAI.
        rf"tokens={_COUNT} cannot be greater than max_model_len=(?P<limit>{_COUNT})",  # vLLM.
        # TensorRT-LLM's engine backend.
        rf"prompt length \((?P<prompt>{_COUNT}).*should not exceed max_seq_len \((?P<limit>{_COUNT})",
    )
]


def refused_field(message: str, fields: Iterable[str]) -> str | None:
    """The first of `fields` that `message` names, if it objects to anything."""
    reason = _QUOTED_REQUEST.split(message, maxsplit=1)[0]
    if not _OBJECTION.search(reason):
        return None
    known = set(fields)
    return next((word for word in re.findall(r"\w+", reason.lower()) if word in known), None)


def room_for_answer(message: str) -> int | None:
    """The largest `max_tokens` that the server would take, if its refusal says. It is 0 or less for a long prompt."""
    for pattern in _ROOM:
        if found := pattern.search(message):
            return int(found["limit"]) - int(found.groupdict().get("prompt", 0))
    return None
