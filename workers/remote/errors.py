"""Interprets a server's error response: which of our errors it is, its message, and when to retry."""

import math
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any

from scaffolding.errors import (
    NoAccess,
    Outage,
    PromptTooLong,
    RateLimited,
    SampleRejected,
    ScaffoldingError,
    WorkerError,
    WorkerUnavailable,
)
from scaffolding.workers.common.trtllm import PROMPT_TOO_LONG

# How servers report a prompt that exceeds the context.
_CONTEXT_OVERFLOW = re.compile(
    "context_length_exceeded"  # OpenAI, trtllm-serve and our own server.
    "|exceed_context_size_error"  # llama.cpp.
    "|maximum context length|longer than the maximum model length"  # vLLM.
    "|model's context length|exceeds the maximum allowed length"  # SGLang.
    "|exceeds the context length"  # Ollama.
    "|exceeds? (?:the )?(?:model's )?context (?:window|limit)"  # Gateways.
    "|max-model-len"  # transformers serve.
    f"|{PROMPT_TOO_LONG.pattern}"
)
# pydantic's errors go on to quote the whole request, whose words say nothing about the error.
QUOTED_REQUEST = re.compile(r"""['"]input['"]:|input_value=""")
# A spent balance or budget, which comes with 400, 401, 403 or 429.
_SPENT = re.compile(
    "insufficient[_ ](?:quota|balance|credits|funds)|billing_(?:hard_limit|not_active|error)"  # OpenAI, DeepSeek.
    r"|credit balance is too low|your specified (?:\w+ )?API usage limits|spend(?:ing)?[_ ](?:limit|cap)"  # Anthropic.
    "|budget_exceeded|budget has been exceeded|exceeded ?budget|crossed budget"  # LiteLLM.
    "|key limit exceeded|credits are depleted",  # OpenRouter, Gemini.
    re.IGNORECASE,
)
_NO_ALLOWANCE_TODAY = re.compile(r"PerDay|limit: 0,")  # Gemini lists each quota that was exceeded.
_LONG_QUOTA = re.compile(r"per[-_ ](?:day|month)|daily|monthly|exceeded your current quota", re.IGNORECASE)
# Gemini words a limit by the minute just as OpenAI words a spent quota, and other limits mention the day's in passing.
_SHORT_QUOTA = re.compile(
    r"per[-_ ]?(?:min|sec)|(?:requests|tokens)/(?:s|min)|\b[RTQ]P[MS]\b|RESOURCE_EXHAUSTED|ai\.google\.dev"
    r"|current quota.*(?:retry|try again) (?:in|after) [\d.]+ ?m?s",
    re.IGNORECASE,
)
_SHORT_WAIT = 60.0  # A quota that comes back within this many seconds is a rate limit, whatever it is called.
_TOKEN_RATE = re.compile(r"Request too large.{0,200}?tokens per min\w* \(TPM\)(?:: Limit (\d{1,12}))?")
_BAD_KEY = re.compile("API key (?:not valid|expired)|(?:invalid|incorrect)[_ ]api[_ ]key", re.IGNORECASE)
_FILTERED = re.compile("content_filter|content_policy_violation|ContentPolicyViolation|invalid_prompt|was flagged for")
# The status that an error in mid-stream would have had, by its `code` or `type`.
_STATUS_OF = {
    **dict.fromkeys(("rate_limit_exceeded", "rate_limit_error", "too_many_requests", "queue_full"), 429),
    **dict.fromkeys(("overloaded_error", "service_unavailable", "worker_unavailable", "shutting_down"), 503),
    "upstream_timeout": 504,
    "authentication_error": 401,
    "invalid_request_error": 400,
}
# A conflict, a lock, a failed upstream, too early, no capacity, and cancelled. None says that the request is wrong.
_PASSING = {409, 423, 424, 425, 498, 499}
# The codes with which our own server says that asking again would not help.
_FINAL: Mapping[str, type[ScaffoldingError]] = {
    "upstream_error": NoAccess,
    "sample_rejected": SampleRejected,
    "worker_error": WorkerError,
    "budget_exceeded": WorkerError,
}


class NotFound(NoAccess):
    """The server has no such route or model."""


class Unauthorized(NoAccess):
    """The key is missing or wrong, or does not open this route."""


class QuotaSpent(NoAccess):
    """The account's balance, budget or daily allowance is used up."""


class OverTokenRate(NoAccess):
    """One request asks for more tokens than the account may use in a minute."""

    @property
    def limit(self) -> int:
        """The tokens a minute, or 0 if the server does not say."""
        return int(found[1] or 0) if (found := _TOKEN_RATE.search(str(self))) else 0


class BadRequest(WorkerError):
    """The server rejected this request as invalid, with status 400 or 422."""


class ServerError(WorkerUnavailable):
    """The server failed on this request, as with status 500. The cause may be the request's or the server's."""


class NotAReply(WorkerError):
    """A status of 200 came with a web page or an empty body. To a probe, this means that the route does not exist."""


@contextmanager
def expecting_a_reply() -> Iterator[None]:
    """On a route that must exist, `NotAReply` is a gateway's fault, which says nothing about the task."""
    try:
        yield
    except NotAReply as error:
        raise WorkerUnavailable(str(error)) from None


def error_class(status: int | None, reply: Any, wait: float | None = None) -> type[ScaffoldingError]:
    """The error to raise. `wait` is the seconds of `Retry-After`.

    `status` is None if the error came after a status of 200, as in the middle of a stream.
    """
    detail = _detail(reply)
    code, kind = (str(detail.get(name)) if isinstance(detail, dict) else "" for name in ("code", "type"))
    # Gateways use some of these codes for passing faults, but their errors have no `param`.
    if kind == "server_error" and code in _FINAL and "param" in detail:
        return _FINAL[code]
    text = QUOTED_REQUEST.split(f"{code} {kind} {reply}", maxsplit=1)[0]
    if status is None:
        status = int(code) if re.fullmatch(r"[45]\d\d", code) else _STATUS_OF.get(code) or _STATUS_OF.get(kind)
    if status == 402 or _SPENT.search(text) or (status == 429 and _is_long_quota(text, wait)):
        return QuotaSpent
    if _TOKEN_RATE.search(text):
        return OverTokenRate
    if status == 413 or (status in (None, 400, 422) and _CONTEXT_OVERFLOW.search(str(reply))):
        return PromptTooLong
    if status in (None, 400, 403, 422) and _FILTERED.search(text):
        return SampleRejected
    if status in (401, 403, 407) or (status == 400 and _BAD_KEY.search(text)):
        return Unauthorized
    if status in (400, 422):
        return BadRequest
    if status in (404, 405, 501):
        return NotFound
    if status == 429:
        return RateLimited
    if status is None or status == 500 or status in _PASSING:
        return Outage if "overloaded" in text.lower() else ServerError
    return Outage if status == 408 or status > 500 else WorkerError


def _is_long_quota(text: str, wait: float | None) -> bool:
    is_short = _SHORT_QUOTA.search(text) or (wait is not None and wait <= _SHORT_WAIT)
    return bool(_NO_ALLOWANCE_TODAY.search(text) or (_LONG_QUOTA.search(text) and not is_short))


def message_of(reply: Any) -> Any:
    detail = _detail(reply)
    return detail.get("message") or detail if isinstance(detail, dict) else detail


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds to wait, from OpenAI's `retry-after-ms` header, or from `Retry-After` as a number or a date."""
    for name, unit in (("retry-after-ms", 1e-3), ("Retry-After", 1.0)):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) * unit) < math.inf:
                return seconds
    with suppress(KeyError, ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(headers["Retry-After"]).timestamp() - time.time())
    return None


def _detail(reply: Any) -> Any:
    """Unwrap {"error": ...} or {"detail": ...}. Some servers send the error object with no wrapper."""
    if isinstance(reply, list) and len(reply) == 1:  # Gemini puts it in a list.
        reply = reply[0]
    return reply.get("error") or reply.get("detail") or reply if isinstance(reply, dict) else reply
