"""Reads a server's refusal of a request: which field it objects to, or what it says of the room for an answer."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from scaffolding.errors import PromptTooLong, ScaffoldingError
from scaffolding.workers.remote.errors import QUOTED_REQUEST, OverTokenRate

_OBJECTION = re.compile(
    r"support|allow|permit|deprecated|invalid|unknown|unrecogni[sz]ed|unexpected|not (?:enabled|available)"
    r"|\b(?:only|must|should)\b",
    re.IGNORECASE,
)
_STATUS = re.compile(r"^\S* (?:answered (?P<status>\d+)|reported an error):")

_COUNT = r"\d{1,9}"
_CONTEXT = re.compile(
    rf"(?:context (?:length|window) (?:of|is)(?: only)?|max_model_len=(?:max_total_tokens=)?|max_seq_len \("
    rf"|`max_new_tokens` must be <=) ?({_COUNT})"
)
# The prompt's exact length. vLLM's "at least N input tokens" is only where it stopped counting.
_PROMPT = re.compile(
    rf"(?<!least )\b({_COUNT}) (?:tokens from the input|in the messages|in (?:your|the) prompt|of text input"
    rf"|input tokens(?!\))|`inputs` tokens)|prompt length \(({_COUNT})"
)
_OUTPUT_LIMIT = re.compile(rf"supports at most ({_COUNT}) completion tokens|lower max_tokens to ({_COUNT})")
_ABOUT_THE_PROMPT = re.compile(
    r"is longer than the m|exceeds the maximum allowed length|messages resulted in|max_num_tokens|default_max_tokens"
    r"|(?:input|prompt) is too long|than max_seq_len"
)
_ABOUT_THE_LIMIT = re.compile(
    r"max\w*[_ ]?tokens|max(?:imum)? (?:output|completion)|(?:output|completion) tokens", re.I
)
_ABOUT_THE_CONTEXT = re.compile(r"context|too many tokens|token limit", re.IGNORECASE)
_NO_SUCH_FIELD = re.compile(r"unsupported parameter|unrecogni[sz]ed|is not supported with", re.IGNORECASE)


class LengthRefusal(NamedTuple):
    """A refusal that a lower `max_tokens` may avoid, with the token counts that it gives."""

    of_context: bool  # The prompt counts against the limit.
    context: int | None = None
    prompt: int | None = None
    output_limit: int | None = None


def refused_field(message: str, fields: Iterable[str]) -> str | None:
    """The first of `fields` that `message` names, if it objects to anything."""
    reason = QUOTED_REQUEST.split(message, maxsplit=1)[0]
    if not _OBJECTION.search(reason):
        return None
    known = set(fields)
    return next((word for word in re.findall(r"\w+", reason.lower()) if word in known), None)


def refused_streaming(message: str) -> str | None:
    """The field that `message` names, if it may be a refusal to stream: "stream" or "stream_options"."""
    reason = QUOTED_REQUEST.split(message, maxsplit=1)[0]
    if re.search("stream_options|include_usage|continuous_usage_stats", reason):
        return "stream_options"
    return "stream" if re.search(r"\bstream(?:ing|ed)?\b", reason, re.IGNORECASE) else None


def length_refusal(error: ScaffoldingError, max_tokens: int) -> LengthRefusal | None:
    """What `error` says of the room for an answer, or None if a lower `max_tokens` would not help."""
    if isinstance(error, OverTokenRate):  # Half of a minute's tokens leaves room for the prompt.
        return LengthRefusal(False, output_limit=error.limit // 2) if 0 < error.limit // 2 < max_tokens else None
    heading = _STATUS.match(message := str(error))
    if heading is None or (heading["status"] == "413" and "token" not in message):
        return None
    reason = QUOTED_REQUEST.split(message[heading.end() :], maxsplit=1)[0]
    reason = re.sub(r"(?<=\d),(?=\d{3}\b)", "", reason)
    if _ABOUT_THE_PROMPT.search(reason) or _NO_SUCH_FIELD.search(reason):
        return None
    if context := _number(_CONTEXT, reason):
        return LengthRefusal(True, context, _number(_PROMPT, reason))
    if limit := _number(_OUTPUT_LIMIT, reason):
        return LengthRefusal(False, output_limit=limit)
    if isinstance(error, PromptTooLong) or _ABOUT_THE_CONTEXT.search(reason):
        return LengthRefusal(True)
    if not _ABOUT_THE_LIMIT.search(reason):
        return None
    # There are many wordings, such as "max_tokens: 32768 > 8192" and "the valid range is [1, 8192]".
    numbers = (int(number) for number in re.findall(rf"(?<![\w.-]){_COUNT}\b(?!-)", reason))
    return LengthRefusal(False, output_limit=max((each for each in numbers if 512 <= each < max_tokens), default=None))


def _number(pattern: re.Pattern[str], text: str) -> int | None:
    return int(found[found.lastindex or 0]) if (found := pattern.search(text)) else None
