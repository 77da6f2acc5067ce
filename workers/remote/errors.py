"""Interprets a server's error response: which of our errors it is, its message, and when to retry."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from scaffolding.errors import NoAccess, PromptTooLong, ScaffoldingError, WorkerError, WorkerUnavailable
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


class NotFound(NoAccess):
    """The server has no such route or model."""


class BadRequest(WorkerError):
    """The server rejected this request as invalid, with status 400 or 422."""


def error_class(status: int | None, reply: Any) -> type[ScaffoldingError]:
    """The error to raise. `status` is None if the error came after a status of 200, as in the middle of a stream."""
    if status is None:
        code = detail.get("code") if isinstance(detail := _detail(reply), dict) else None
        status = code if isinstance(code, int) and code >= 400 else None
    if status == 413 or (status in (None, 400, 422) and _CONTEXT_OVERFLOW.search(str(reply))):
        return PromptTooLong
    if status is None:
        refused = isinstance(detail, dict) and detail.get("type") == "invalid_request_error"
        return WorkerError if refused else WorkerUnavailable
    if status in (401, 403):
        return NoAccess
    if status in (400, 422):
        return BadRequest
    if status in (404, 405, 501):
        return NotFound
    return WorkerUnavailable if status in (408, 429) or status >= 500 else WorkerError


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
    return reply.get("error") or reply.get("detail") or reply if isinstance(reply, dict) else reply
