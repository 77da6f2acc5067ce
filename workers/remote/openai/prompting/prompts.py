"""Decides how a task's prompt is sent, as a chat or as raw text, so that the model sees exactly prompt + prefix."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from scaffolding.errors import ConfigError, PromptError
from scaffolding.reasoning.formats import opener_at_end
from scaffolding.reasoning.parser import parse_turn
from scaffolding.types.prompt import Message, Prompt
from scaffolding.types.sampling import is_constrained, split_stops
from scaffolding.types.tasks import GenerateTask
from scaffolding.workers.common.text.thinking import turn_so_far
from scaffolding.workers.remote.client import HttpClient
from scaffolding.workers.remote.errors import BadRequest
from scaffolding.workers.remote.openai.prompting.controls import QUESTION
from scaffolding.workers.remote.openai.prompting.prefill_check import PrefillCheck, check_prefill
from scaffolding.workers.remote.openai.prompting.rendering import RenderedPrompt, Renderer
from scaffolding.workers.remote.openai.protocol.request import encode_messages, raw_prompt_fields, with_extra_body
from scaffolding.workers.remote.openai.protocol.schema import CompletionChunk, parse
from scaffolding.workers.remote.openai.server import Server
from scaffolding.workers.remote.probing import ask

T = TypeVar("T")

_MAX_SHARED = 256


class PreparedPrompt(NamedTuple):
    fields: dict[str, Any]  # `messages` and what goes with them, or `prompt`.
    opener: str | None  # The tag with which the prompt opens a thought, or "". None if the prompt cannot be seen.
    tokens: int | None = None  # The length of the prompt and the prefix, if it is known.
    text: str = ""  # The rendered prompt, if it was needed.

    @property
    def is_chat(self) -> bool:
        return "messages" in self.fields


@dataclass
class _Shared(Generic[T]):
    """A value that sibling tasks all need, and that the first of them fetches."""

    lock: asyncio.Lock
    value: T | None = None


def _shared(cache: dict[Any, _Shared[T]], key: object) -> _Shared[T]:
    if key not in cache and len(cache) >= _MAX_SHARED:
        del cache[next(iter(cache))]
    return cache.setdefault(key, _Shared(asyncio.Lock()))


class PromptBuilder:
    def __init__(self, client: HttpClient, server: Server, extra_body: Mapping[str, Any]) -> None:
        self._client, self._server, self._extra_body = client, server, extra_body
        self._rendered: dict[tuple[Prompt, str], _Shared[RenderedPrompt]] = {}
        self._checks: dict[str, _Shared[PrefillCheck]] = {}
        # The field in which an unknown server has sent a thought. DeepSeek's API needs it back with a tool call.
        self.thought_field: str | None = None

    def can_send_raw(self, prompt: Prompt) -> bool:
        server = self._server
        if prompt.messages is None:
            return prompt.text is not None and not server.profile.native
        return server.renderer is not None and not (server.no_continuation or prompt.tools or prompt.images)

    async def prepare(self, task: GenerateTask, *, count: bool) -> PreparedPrompt:
        """With `count`, the prompt's length is wanted too."""
        server, prompt = self._server, task.prompt
        if prompt.messages is None:
            return await self._raw_text(task)
        if server.profile.native:
            turns = await encode_messages(prompt.messages, native=True)
            fields = self._prefilled(turns, task.prefix) if task.prefix or task.prefix_ids else {"messages": turns}
            return PreparedPrompt(fields, "")

        controls = server.controls.fields(task.sampling)
        shows_thoughts = bool(server.controls.thinks or server.controls.format)
        # A reasoning parser would trim the text of a step, and hide the tags at which a controller may stop.
        is_step = (task.will_continue or split_stops(task.sampling)[0]) and not is_constrained(task.sampling)
        needs_raw = task.prefix or (is_step and shows_thoughts) or server.chat_erases_tags
        if server.renderer and self.can_send_raw(prompt) and needs_raw:
            rendered = await self._render(server.renderer, prompt, controls)
            turn = turn_so_far(rendered.text, task.prefix, task.thought_opener)
            raw = await server.renderer.raw_prompt(rendered, turn)
            opener = opener_at_end(rendered.text) or task.thought_opener
            return PreparedPrompt({"prompt": raw}, opener, None if isinstance(raw, str) else len(raw), rendered.text)

        if task.prefix or (task.will_continue and not self.can_send_raw(prompt)):
            await self._require_exact_prefill(task, controls)
        turns = await self._encode(prompt.messages)
        fields = (self._prefilled(turns, task.prefix) if task.prefix else {"messages": turns}) | controls
        if server.renderer is None:
            return PreparedPrompt(fields, "" if task.prefix else None)
        if not (shows_thoughts or count or "chat_template_kwargs" in controls):
            return PreparedPrompt(fields, "")
        with suppress(BadRequest, PromptError):  # The chat request itself gives the better error.
            rendered = await self._render(server.renderer, prompt, controls)
            tokens = len(rendered.token_ids) if rendered.token_ids and not prompt.images else None
            return PreparedPrompt(fields, opener_at_end(rendered.text), tokens, rendered.text)
        return PreparedPrompt(fields, None)

    async def _raw_text(self, task: GenerateTask) -> PreparedPrompt:
        server, text = self._server, task.prompt.text
        if server.profile.native:
            return PreparedPrompt(raw_prompt_fields(server.profile, task, server.name), "")
        if text is None:
            tokens = None if task.prefix else len(task.prompt.token_ids or ())
            return PreparedPrompt(raw_prompt_fields(server.profile, task, server.name), task.thought_opener, tokens)
        task = task.model_copy(update={"prefix": turn_so_far(text, task.prefix, task.thought_opener)})
        fields = raw_prompt_fields(server.profile, task, server.name)
        if server.renderer and not text[:1].isalnum():  # The server adds its own BOS token.
            fields["prompt"] = fields["prompt"].removeprefix(await server.renderer.added_bos()) or fields["prompt"]
        return PreparedPrompt(fields, opener_at_end(text) or task.thought_opener, text=text)

    async def _encode(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        turns = await encode_messages(messages, thought_fields=self._server.profile.thought_fields)
        if self.thought_field and self._server.info.profile == "generic":
            for turn, message in zip(turns, messages, strict=True):
                if message.tool_calls and (thought := parse_turn(message.content).thought):
                    turn[self.thought_field] = thought
        return turns

    def _prefilled(self, turns: list[dict[str, Any]], prefix: str) -> dict[str, Any]:
        fields = self._server.profile.prefill_fields or {}
        return {"messages": [*turns, {"role": "assistant", "content": prefix}], **fields}

    async def _render(self, renderer: Renderer, prompt: Prompt, controls: Mapping[str, Any]) -> RenderedPrompt:
        shared = _shared(self._rendered, (prompt, json.dumps(controls)))
        async with shared.lock:
            if shared.value is None:
                # Images are left out: a prompt with any is rendered only to see how it ends.
                messages = [m.model_copy(update={"images": (), "image_offsets": ()}) for m in prompt.messages or ()]
                shared.value = await renderer.render(messages, prompt.tools, controls)
            return shared.value

    async def _require_exact_prefill(self, task: GenerateTask, controls: Mapping[str, Any]) -> None:
        server, images = self._server, task.prompt.images
        if server.no_continuation:
            raise ConfigError(f"{server.name} cannot continue a partial answer: {server.no_continuation}")
        if server.profile.prefill_fields is None:
            raise ConfigError(f"{server.name} continues only raw text, which holds no images: use whole samples.")
        shared = _shared(self._checks, json.dumps(controls))
        async with shared.lock:
            check = shared.value = shared.value or await check_prefill(partial(self._count_prompt, controls))
        has_thought = parse_turn(task.prefix).thought is not None
        if not check.is_exact or task.thought_opener or (has_thought and not check.keeps_thoughts):
            advice = (
                "raw text holds no images: use whole samples" if images else "/tokenize is missing: pass tokenizer="
            )
            raise ConfigError(
                f"{server.name} cannot continue a partial answer exactly. Its chat template rewrites one, and {advice}."
            )

    async def _count_prompt(self, controls: Mapping[str, Any], prefix: str) -> int:
        turns = await encode_messages([QUESTION])
        fields = self._prefilled(turns, prefix) if prefix else {"messages": turns}
        body = with_extra_body({"model": self._server.info.model, **fields, **controls}, self._extra_body)
        self._server.probes += 1
        try:
            reply = await ask(lambda: self._client.post("chat/completions", body | {"max_tokens": 1}))
        except BadRequest:  # The template has changed the message so much that the server cannot find its end.
            return -1
        usage = parse(CompletionChunk, reply, self._server.name).usage
        return (usage and usage.prompt_tokens) or 0
