"""A model behind an OpenAI-compatible server."""

import asyncio
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from scaffolding.errors import ConfigError
from scaffolding.types.prompt import Message, ToolSpec
from scaffolding.types.sampling import Sampling
from scaffolding.types.tasks import Delta, GenerateTask
from scaffolding.worker import Capabilities, Emit
from scaffolding.workers.remote.client import TIMEOUT
from scaffolding.workers.remote.errors import BadRequest, NotFound
from scaffolding.workers.remote.identical_samples import SamenessWatch
from scaffolding.workers.remote.openai.chat_template import LocalTemplate
from scaffolding.workers.remote.openai.discovery import client_for, discover
from scaffolding.workers.remote.openai.profiles import PROFILES, Profile, check_profile
from scaffolding.workers.remote.openai.request import option_fields, raw_prompt, wire_messages, with_extra
from scaffolding.workers.remote.openai.request_constraints import check_shape, grammar_of, shape_fields
from scaffolding.workers.remote.openai.response import Reply
from scaffolding.workers.remote.openai.schema import Chunk, Properties, Rendered, parse
from scaffolding.workers.remote.openai.served_model import ServedWorker

_NO_CONTINUATION = (
    "its API starts a new turn after every message. Use whole samples; or, if it has a completions route, pass the "
    "model's tokenizer= so that we can send the turn as raw text."
)
_ABOUT_SHAPE = re.compile("schema|grammar|regex|response_format|tool", re.IGNORECASE)
_UNLIKELY = "7041"  # for a model to write unless a grammar makes it


class OpenAIWorker(ServedWorker):
    """Generates on trtllm-serve, vLLM, SGLang, llama.cpp, Ollama, transformers serve, OpenAI or `scaffolding serve`.

    The server's list of models gives `model`, if there is only one, and the `profile` of its dialect. The key is
    `api_key`, or SCAFFOLDING_API_KEY; OPENAI_API_KEY goes to OpenAI alone. `timeout` is the seconds to wait for a whole
    reply, or for the next piece of a stream. `stream` streams every request, so that cancelled samples are counted.
    `tokenizer`, a Hugging Face id or a folder, has the chat template with which to continue a turn as raw text.
    `extra_body` adds fields to each request, and a value of None takes one out.
    """

    capabilities = Capabilities(generate=True)  # the rest is known once it has started

    def __init__(
        self,
        url: str,
        *,
        model: str | None = None,
        api_key: str | None = None,
        profile: str | None = None,
        capacity: int | None = None,
        timeout: float = TIMEOUT,
        stream: bool = False,
        tokenizer: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        check_profile(profile, PROFILES)
        super().__init__(client_for(url, api_key, timeout, headers), profile, model, capacity, extra_body)
        self._stream, self._tokenizer = stream, tokenizer
        self._profile = PROFILES["generic"]  # until `start` finds out
        self._watch = SamenessWatch(self._name)
        self._has_grammars: bool | None = None  # of a server that may lack them, once it has been asked
        self._span_attributes: dict[str, Any] = {}  # for telemetry

    async def start(self) -> None:
        client = self._client
        await client.open()
        served = await discover(client, *self._asked)
        profile = PROFILES[served.profile]
        if self._tokenizer and profile.raw_prompts and not profile.native:
            profile = replace(profile, continues="local template")
        if not profile.keep_alive:
            await client.open(keep_alive=False)
        properties = await self._properties(profile)
        sampling, continuation = profile.sampling, profile.continues is not None
        tools = profile.tools and properties.chat_template_caps.supports_tools
        images = profile.images and properties.modalities.vision
        if offer := served.offer:
            images = offer.images
            sampling, continuation, tools = offer.sampling & sampling, offer.continuation, offer.tools
            profile = replace(profile, options={k: name for k, name in profile.options.items() if k in sampling})

        shown = client.sanitize(served.model)
        self._name = f"{shown} at {client.name} ({served.profile})"
        self._model, self._profile = served.model, profile
        self._template = LocalTemplate(self._tokenizer or served.model, f"{self._name} continues only raw text")
        self._watch = SamenessWatch(self._name)
        note = _NO_CONTINUATION if profile.continues is None else ""
        self.capabilities = Capabilities(
            generate=True,
            continuation=continuation,
            tools=tools,
            images=images,
            adapters=served.adapters,
            sampling=sampling,
            note=note,
        )
        self.capacity = self._capacity or served.capacity or properties.total_slots or profile.capacity
        self._has_grammars, self._asking = None, asyncio.Lock()
        self._span_attributes = {
            "gen_ai.provider.name": served.profile,
            "gen_ai.request.model": shown,
            "server.address": client.url.host,
            "server.port": client.url.port,
        }

    def _refuse(self, sampling: Sampling, continues: bool, tools: tuple[ToolSpec, ...]) -> None:
        check_shape(self._profile, self._name, sampling, continues, tools)

    async def generate(self, task: GenerateTask, emit: Emit) -> Delta:
        siblings, text = self._watch.launched(task), None
        try:
            last = await self._generate(task, emit)
            text = last.text
            return last
        except BadRequest as error:
            # Every sample has the same schema and tools, so none would fare better.
            shaped = grammar_of(task.sampling) or task.prompt.tools
            if shaped and _ABOUT_SHAPE.search(str(error).removeprefix(self._client.name)):
                raise ConfigError(str(error)) from None
            raise
        finally:
            if siblings:
                self._watch.ended(siblings, task.seed, text)

    async def _generate(self, task: GenerateTask, emit: Emit) -> Delta:
        profile, messages = self._profile, task.prompt.messages
        self._refuse(task.sampling, bool(task.prefix), task.prompt.tools)
        shape = shape_fields(profile, self._name, task)
        if profile.optional_grammars and grammar_of(task.sampling):
            await self._require_grammars()
        if messages is None:
            body = raw_prompt(profile, task, self._name)
        elif task.prefix or (task.prefix_ids and profile.native):
            body = await self._continuation(messages, task.prefix)
        else:
            body = {"messages": await wire_messages(messages, native=profile.native)}
        chat = "messages" in body
        route = "chat/completions" if chat else "completions"
        model = self._model
        if adapter := task.sampling.adapter:
            model = profile.adapter_model.format(model=model, adapter=adapter)
        body |= {"model": model, **option_fields(profile, task, chat=chat), **shape}

        streamed = task.stream or self._stream or bool(task.sampling.stop and profile.keep_stop is None)
        reply = Reply(task, profile, emit, self._name, streamed=streamed)
        try:
            if streamed:
                body |= {"stream": True, **profile.when_streaming}
                await self._client.stream(route, with_extra(body, self._extra), reply.take)
            else:
                reply.take(await self._client.post(route, with_extra(body, self._extra)))
            return reply.finish()
        except BaseException:
            reply.flush()  # what was used still counts
            raise

    async def _continuation(self, messages: Sequence[Message], prefix: str) -> dict[str, Any]:
        """The input fields that leave the model's turn open after `prefix`."""
        way = self._profile.continues
        if way is None:
            raise ConfigError(f"{self._name} cannot continue a partial answer: {_NO_CONTINUATION}")
        if isinstance(way, str) and any(message.images for message in messages):
            raise ConfigError(f"{self._name} continues only raw text, which holds no images: use whole samples.")
        if way == "local template":
            return {"prompt": await self._template.render(messages, add_generation_prompt=True) + prefix}
        turns = await wire_messages(messages, native=self._profile.native)
        if way == "server template":
            body = with_extra({"model": self._model, "messages": turns}, self._extra)
            return {
                "prompt": parse(Rendered, await self._client.post("../apply-template", body), self._name).prompt
                + prefix
            }
        return {"messages": [*turns, {"role": "assistant", "content": prefix}], **way}

    async def _require_grammars(self) -> None:
        """No route tells whether grammars are on, so the first task that has one has a few tokens written under one."""
        async with self._asking:
            if self._has_grammars is None:
                body = {"model": self._model, "prompt": "Hello", "max_tokens": len(_UNLIKELY), "temperature": 0}
                body |= self._profile.grammars["json_schema"](f'{{"enum":[{_UNLIKELY}]}}')
                choices = parse(Chunk, await self._client.post("completions", body), self._name).choices
                text = (choices[0].text or "").strip() if choices else ""
                self._has_grammars = bool(text) and _UNLIKELY.startswith(text)
        if not self._has_grammars:
            raise ConfigError(f"{self._name} ignores json_schema and regex: start it with a guided_decoding_backend.")

    async def _properties(self, profile: Profile) -> Properties:
        if route := profile.properties_route:
            with suppress(NotFound):  # a proxy may pass on /v1 alone
                return parse(Properties, await self._client.get(route), self._name)
        return Properties()
