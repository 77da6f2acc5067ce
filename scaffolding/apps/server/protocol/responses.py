"""Builds the JSON of chat completion and text completion responses from chunks and usage."""

import re
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import starmap
from typing import Any, ClassVar, TypeAlias

from scaffolding.apps.server.choices import ChoiceChunk, merge_chunks
from scaffolding.apps.server.jobs import Job
from scaffolding.apps.server.protocol.requests import ChatCompletionRequest
from scaffolding.apps.server.thoughts import ThoughtSplitter
from scaffolding.tracing.trace import Usage
from scaffolding.types.candidate import Candidate
from scaffolding.types.prompt import ToolCall

Json: TypeAlias = dict[str, Any]

_MIN_LOGPROB = -9999.0  # OpenAI sends this in place of negative infinity, which JSON cannot hold.
_STRAY_BYTE = re.compile(rb"\\x([89a-f][0-9a-f])")


class ResponseBuilder:
    """Builds the response to one request. A subclass supplies the fields that differ between the routes."""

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

    def whole(self, choices: Sequence[Sequence[ChoiceChunk]], usages: Sequence[Usage]) -> Json:
        """Return the response to a request that is not streamed, from all the chunks of each choice."""
        return self._document([each for chunks in choices for each in self._ready(merge_chunks(chunks))], usages)

    def events(self, chunk: ChoiceChunk) -> list[Json]:
        """Return the events that a stream can send once it has `chunk`."""
        return [self._document([each]) for each in self._ready(chunk) if not each.empty]

    def usage_event(self, usages: Sequence[Usage]) -> Json:
        return self._document([], usages)

    def _ready(self, chunk: ChoiceChunk) -> list[ChoiceChunk]:
        """Take a choice's next chunk, and return those to send."""
        return [chunk]

    def _document(self, chunks: Sequence[ChoiceChunk], usages: Sequence[Usage] = ()) -> Json:
        document = self._head | {"choices": [self._choice(chunk) for chunk in chunks]}
        return document | {"usage": _usage(usages)} if usages else document

    def _choice(self, chunk: ChoiceChunk) -> Json:
        choice = {
            "index": chunk.index,
            **self._text(chunk),
            "logprobs": self._logprobs(chunk) if self.job.sampling.logprobs else None,
            "finish_reason": chunk.finish_reason,
            "stop_reason": chunk.stop_reason,
        }
        if self.job.body.return_token_ids:
            choice["token_ids"] = chunk.token_ids
        if chunk.prefix_ids is not None:
            choice["prefix_token_ids"] = chunk.prefix_ids
        if chunk.thought_opener:
            choice["thought_opener"] = chunk.thought_opener
        if chunk.tally:
            choice["tally"] = chunk.tally
        return choice

    def _text(self, chunk: ChoiceChunk) -> Json:
        raise NotImplementedError

    def _logprobs(self, chunk: ChoiceChunk) -> Json:
        raise NotImplementedError


class ChatResponseBuilder(ResponseBuilder):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._role_sent: set[int] = set()
        separates = isinstance(job.body, ChatCompletionRequest) and job.body.separate_reasoning
        prefixes = [start.text if isinstance(start, Candidate) else "" for start in job.starts] if separates else []
        self._splitters = [ThoughtSplitter(prefix, thinks=job.thinks) for prefix in prefixes]

    def _ready(self, chunk: ChoiceChunk) -> list[ChoiceChunk]:
        if not self._splitters:
            return [chunk]
        ready = []
        for each in self._splitters[chunk.index].push(chunk):
            # Clients written for DeepSeek read only one of the two fields in an event.
            if self.job.body.stream and each.thought and each.text:
                ids: list[int] | None = None if each.token_ids is None else []
                ready += [ChoiceChunk(each.index, token_ids=ids, thought=each.thought), replace(each, thought="")]
            else:
                ready.append(each)
        return ready

    def _text(self, chunk: ChoiceChunk) -> Json:
        role = {} if chunk.index in self._role_sent else {"role": "assistant"}
        self._role_sent.add(chunk.index)
        turn: Json = role | {"content": chunk.text}
        if chunk.thought:
            turn["reasoning_content"] = chunk.thought
        if chunk.tool_calls:
            turn |= {
                "content": chunk.text or None,
                "tool_calls": list(starmap(self._call, enumerate(chunk.tool_calls))),
            }
        return {"delta" if self.job.body.stream else "message": turn}

    def _call(self, index: int, call: ToolCall) -> Json:
        fields = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        return {"index": index, **fields} if self.job.body.stream else fields

    def _logprobs(self, chunk: ChoiceChunk) -> Json:
        return {
            "content": [
                _entry(token.token_text, token.logprob)
                | {"top_logprobs": [_entry(*each) for each in token.alternatives]}
                for token in chunk.tokens
            ]
        }


class CompletionResponseBuilder(ResponseBuilder):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._offsets: Counter[int] = Counter()  # This counts each choice's characters so far, for `text_offset`.

    def _text(self, chunk: ChoiceChunk) -> Json:
        return {"text": chunk.text}

    def _logprobs(self, chunk: ChoiceChunk) -> Json:
        offsets = []
        for token in chunk.tokens:
            offsets.append(self._offsets[chunk.index])
            self._offsets[chunk.index] += len(_bytes(token.token_text).translate(None, _CONTINUATION_BYTES))
        return {
            "tokens": [token.token_text for token in chunk.tokens],
            "token_logprobs": [_finite(token.logprob) for token in chunk.tokens],
            "top_logprobs": [_by_token_text(token.alternatives) for token in chunk.tokens],
            "text_offset": offsets,
        }


_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # Removing these from UTF-8 leaves exactly one byte for each character.


def _by_token_text(alternatives: Sequence[tuple[str, float]]) -> dict[str, float]:
    likeliest: dict[str, float] = {}
    # Several tokens can have the same text, as special tokens do. The likeliest is first.
    for token_text, logprob in alternatives:
        likeliest.setdefault(token_text, _finite(logprob))
    return likeliest


def _entry(token_text: str, logprob: float) -> Json:
    return {"token": token_text, "logprob": _finite(logprob), "bytes": list(_bytes(token_text))}


def _bytes(token_text: str) -> bytes:
    """Return a token's bytes. Workers write a byte that is not valid UTF-8 by itself as a hexadecimal escape."""
    return _STRAY_BYTE.sub(lambda match: bytes([int(match[1], 16)]), token_text.encode(errors="replace"))


def _finite(logprob: float) -> float:
    return logprob if logprob > _MIN_LOGPROB else _MIN_LOGPROB


def _usage(usages: Sequence[Usage]) -> Json:
    prompt, completion = sum(u.prompt_tokens for u in usages), sum(u.completion_tokens for u in usages)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in usages)},
        **({"lower_bound": True} if any(u.lower_bound for u in usages) else {}),
    }
