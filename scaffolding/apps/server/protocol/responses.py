"""Pieces and usage in the JSON of OpenAI's two generation routes."""

import re
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from itertools import starmap
from typing import Any, ClassVar, TypeAlias

from scaffolding.apps.server.choices import Piece
from scaffolding.apps.server.jobs import Job
from scaffolding.tracing.trace import Usage
from scaffolding.types.prompt import ToolCall

Json: TypeAlias = dict[str, Any]

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for a log-probability that JSON cannot hold
_STRAY_BYTE = re.compile(rb"\\x([89a-f][0-9a-f])")


class Reply:
    """The reply to one request. A subclass supplies what differs between the routes."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, job: Job) -> None:
        self.job = job
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if job.body.stream else self.whole_object,
            "created": int(time.time()),
            "model": job.body.model,
        }

    def document(self, pieces: Sequence[Piece], usages: Sequence[Usage] = ()) -> Json:
        """A whole reply, or one chunk of a stream."""
        document = self._head | {"choices": [self._choice(piece) for piece in pieces]}
        return document | {"usage": _usage(usages)} if usages else document

    def _choice(self, piece: Piece) -> Json:
        choice = {
            "index": piece.index,
            **self._text(piece),
            "logprobs": self._logprobs(piece) if self.job.sampling.logprobs else None,
            "finish_reason": piece.finish_reason,
            "stop_reason": piece.stop_reason,
        }
        if self.job.body.return_token_ids:
            choice["token_ids"] = piece.token_ids
        if piece.prefix_ids is not None:
            choice["prefix_token_ids"] = piece.prefix_ids
        if piece.tally:
            choice["tally"] = piece.tally
        return choice

    def _text(self, piece: Piece) -> Json:
        raise NotImplementedError

    def _logprobs(self, piece: Piece) -> Json:
        raise NotImplementedError


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._begun: set[int] = set()

    def _text(self, piece: Piece) -> Json:
        role = {} if piece.index in self._begun else {"role": "assistant"}
        self._begun.add(piece.index)
        turn: Json = role | {"content": piece.text}
        if piece.tool_calls:
            turn |= {
                "content": piece.text or None,
                "tool_calls": list(starmap(self._call, enumerate(piece.tool_calls))),
            }
        return {"delta" if self.job.body.stream else "message": turn}

    def _call(self, index: int, call: ToolCall) -> Json:
        fields = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        return {"index": index, **fields} if self.job.body.stream else fields

    def _logprobs(self, piece: Piece) -> Json:
        return {
            "content": [
                _entry(token.spelling, token.logprob) | {"top_logprobs": [_entry(*each) for each in token.alternatives]}
                for token in piece.tokens
            ]
        }


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._spelt: Counter[int] = Counter()  # characters so far, by choice

    def _text(self, piece: Piece) -> Json:
        return {"text": piece.text}

    def _logprobs(self, piece: Piece) -> Json:
        offsets = []
        for token in piece.tokens:
            offsets.append(self._spelt[piece.index])
            self._spelt[piece.index] += len(_bytes(token.spelling).translate(None, _CONTINUATION_BYTES))
        return {
            "tokens": [token.spelling for token in piece.tokens],
            "token_logprobs": [_finite(token.logprob) for token in piece.tokens],
            "top_logprobs": [_by_spelling(token.alternatives) for token in piece.tokens],
            "text_offset": offsets,
        }


_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # UTF-8 has exactly one other byte in each character


def _by_spelling(alternatives: Sequence[tuple[str, float]]) -> dict[str, float]:
    likeliest: dict[str, float] = {}
    for spelling, logprob in alternatives:  # special tokens are all spelt alike
        likeliest.setdefault(spelling, _finite(logprob))
    return likeliest


def _entry(spelling: str, logprob: float) -> Json:
    return {"token": spelling, "logprob": _finite(logprob), "bytes": list(_bytes(spelling))}


def _bytes(spelling: str) -> bytes:
    return _STRAY_BYTE.sub(lambda match: bytes([int(match[1], 16)]), spelling.encode(errors="replace"))


def _finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE


def _usage(usages: Sequence[Usage]) -> Json:
    prompt, completion = sum(u.prompt_tokens for u in usages), sum(u.completion_tokens for u in usages)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in usages)},
    }
