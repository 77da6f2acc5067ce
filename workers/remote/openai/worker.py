"""`OpenAIWorker`: a generator behind an OpenAI-compatible server."""

import asyncio
import logging
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from scaffolding.errors import ConfigError, NoAccess, PromptTooLong
from scaffolding.types.prompt import Message, ToolSpec
from scaffolding.types.sampling import Sampling, merged
from scaffolding.types.tasks import Delta, GenerateTask
from scaffolding.worker import Capabilities, Emit
from scaffolding.workers.common.identical_samples import notices_identical_samples
from scaffolding.workers.remote.client import TIMEOUT
from scaffolding.workers.remote.errors import BadRequest, NotFound
from scaffolding.workers.remote.openai.chat_template import LocalChatTemplate
from scaffolding.workers.remote.openai.discovery import client_for, discover
from scaffolding.workers.remote.openai.profiles import PROFILES, Profile, check_profile
from scaffolding.workers.remote.openai.refusals import refused_field, room_for_answer
from scaffolding.workers.remote.openai.request import (
    encode_messages,
    raw_prompt_fields,
    sampling_fields,
    with_extra_body,
)
from scaffolding.workers.remote.openai.request_constraints import check_constraints, constraint_fields, grammar_of
from scaffolding.workers.remote.openai.response import ResponseParser
from scaffolding.workers.remote.openai.schema import (
    AppliedTemplate,
    CompletionChunk,
    LlamaCppProps,
    ServerVersion,
    parse,
)
from scaffolding.workers.remote.openai.served_model import ServedModelWorker

log = logging.getLogger("scaffolding")

_NO_CONTINUATION = (
    "its API starts a new turn after every message. Use whole samples; or, if it has a completions route, pass the "
    "model's tokenizer= so that we can send the turn as raw text."
)
_MENTIONS_CONSTRAINT = re.compile("schema|grammar|regex|response_format|tool", re.IGNORECASE)
# The fields that a server may refuse for one model or route, besides the profile's sampling options.
_OPTIONAL_FIELDS = {"seed", "logprobs", "top_logprobs"}
_MAX_CLAMPS = 2  # SGLang first compares `max_tokens` with the context, and only then counts the prompt.
_PROBE_TEXT = "7041"  # A model would not write this after "Hello" unless a grammar forced it.


class OpenAIWorker(ServedModelWorker):
    """Generates on trtllm-serve, vLLM, SGLang, llama.cpp, Ollama, transformers serve, OpenAI or `scaffolding serve`.

    `profile` names the server's dialect of the API. It is detected from /v1/models, as is `model` if the server has
    only one. The key is `api_key`, or else SCAFFOLDING_API_KEY; OPENAI_API_KEY is sent only to OpenAI. `timeout` is the
    seconds to wait for a whole response, or for the next event of a stream. `stream` streams every request, so that the
    tokens of cancelled samples are counted. `tokenizer`, a Hugging Face id or a folder, supplies the chat template with
    which a turn is continued as raw text. `extra_body` adds fields to each request, and a value of None removes one.
    """

    capabilities = Capabilities(generate=True)  # `start` adds what the server supports.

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
        self._profile = PROFILES["generic"]  # `start` replaces this with the detected profile.
        self._warned_of_logprobs = False
        self._refuses_temperature = False  # Once it has, our default temperature is no longer sent.
        self._has_grammars: bool | None = None  # This is None until `_require_grammars` has probed the server.
        self._span_attributes: dict[str, Any] = {}  # Telemetry adds these to the worker's OpenTelemetry spans.

    async def start(self) -> None:
        client = self._client
        await client.open()
        server = await discover(client, *self._requested)
        profile = PROFILES[server.profile]
        if profile.for_release:
            profile = profile.for_release(profile, await self._fetch_version())
        if self._tokenizer and profile.raw_prompts and not profile.native:
            profile = replace(profile, continuation="local template")
        if not profile.keep_alive:
            await client.open(keep_alive=False)
        props = await self._fetch_props(profile)
        sampling, continuation = profile.sampling, profile.continuation is not None
        tools = profile.tools and props.chat_template_caps.supports_tools
        images = profile.images and props.modalities.vision
        if listed := server.capabilities:
            sampling &= listed.sampling
            continuation, tools, images = listed.continuation, listed.tools, listed.images
            profile = replace(profile, options={k: name for k, name in profile.options.items() if k in sampling})

        shown = client.sanitize(server.model)
        self._name = f"{shown} at {client.name} ({server.profile})"
        self._model, self._profile = server.model, profile
        self._template = LocalChatTemplate(self._tokenizer or server.model, f"{self._name} continues only raw text")
        note = _NO_CONTINUATION if profile.continuation is None else ""
        self.capabilities = Capabilities(
            generate=True,
            continuation=continuation,
            tools=tools,
            images=images,
            adapters=server.adapters,
            sampling=sampling,
            note=note,
        )
        self.capacity = self._capacity or server.capacity or props.total_slots or profile.capacity
        self._has_grammars, self._probe_lock = None, asyncio.Lock()
        self._span_attributes = {
            "gen_ai.provider.name": server.profile,
            "gen_ai.request.model": shown,
            "server.address": client.url.host,
            "server.port": client.url.port,
        }

    def _refuse(self, sampling: Sampling, continues: bool, tools: tuple[ToolSpec, ...]) -> None:
        check_constraints(self._profile, self._name, sampling, continues, tools)

    @notices_identical_samples("Check that the server honours temperature.")
    async def generate(self, task: GenerateTask, emit: Emit) -> Delta:
        self._warn_of_tempered_logprobs(task.sampling)
        # Some servers refuse a `max_tokens` that does not fit, where others write until the context is full.
        for _ in range(_MAX_CLAMPS):
            try:
                return await self._generate(task, emit)
            except (BadRequest, PromptTooLong) as error:
                if not 0 < (room := room_for_answer(str(error)) or 0) < task.sampling.max_tokens:
                    raise
                task = task.model_copy(update={"sampling": merged(task.sampling, {"max_tokens": room})})
        return await self._generate(task, emit)

    async def _generate(self, task: GenerateTask, emit: Emit) -> Delta:
        profile, messages = self._profile, task.prompt.messages
        if profile.max_stop_strings and len(task.sampling.stop) > profile.max_stop_strings:
            profile = replace(profile, keep_stop_fields=None)
        self._refuse(task.sampling, bool(task.prefix), task.prompt.tools)
        constraints = constraint_fields(profile, self._name, task)
        if profile.optional_grammars and grammar_of(task.sampling):
            await self._require_grammars()
        if messages is None:
            body = raw_prompt_fields(profile, task, self._name)
        elif task.prefix or (task.prefix_ids and profile.native):
            body = await self._continuation_fields(messages, task.prefix)
        else:
            body = {"messages": await encode_messages(messages, native=profile.native)}
        chat = "messages" in body
        route = "chat/completions" if chat else "completions"
        model = self._model
        if adapter := task.sampling.adapter:
            model = profile.adapter_model.format(model=model, adapter=adapter)
        body |= {"model": model, **sampling_fields(profile, task, chat=chat), **constraints}
        default_temperature = "temperature" not in {*task.sampling.model_fields_set, *self._extra_body}
        if default_temperature and self._refuses_temperature:
            body.pop("temperature", None)

        streamed = task.stream or self._stream or bool(task.sampling.stop and profile.keep_stop_fields is None)
        parser = ResponseParser(task, profile, emit, self._name, streamed=streamed)
        body = with_extra_body(body | ({"stream": True, **profile.stream_fields} if streamed else {}), self._extra_body)
        try:
            if streamed:
                await self._client.stream(route, body, parser.feed)
            else:
                parser.feed(await self._client.post(route, body))
            return parser.finish()
        except BaseException as error:
            parser.flush()  # The tokens of a failed or cancelled request still count as usage.
            if isinstance(error, BadRequest | NoAccess):
                reason = str(error).removeprefix(self._client.name)
                if default_temperature and refused_field(reason, body.keys() & {"temperature"}):
                    self._refuses_temperature = True
                    return await self._generate(task, emit)
                self._raise_if_misconfigured(error, task, route, body)
            raise

    def _raise_if_misconfigured(
        self, error: BadRequest | NoAccess, task: GenerateTask, route: str, body: Mapping[str, Any]
    ) -> None:
        """Every sample has the same options, schema and tools, so a refusal of one of those ends the run."""
        reason = str(error).removeprefix(self._client.name)
        constrained = grammar_of(task.sampling) or task.prompt.tools
        if isinstance(error, BadRequest) and constrained and _MENTIONS_CONSTRAINT.search(reason):
            raise ConfigError(str(error)) from None
        if field := refused_field(reason, body.keys() & {*self._profile.options.values(), *_OPTIONAL_FIELDS}):
            if field.endswith("logprobs"):
                refused, advice = f"logprobs on /{route}", "Drop that option, or score with a reward."
            else:
                refused, advice = field, f"Leave it unset, or pass extra_body={{{field!r}: None}}."
            raise ConfigError(f"{self._name} refuses {refused}. {advice} (It{reason})") from None

    def _warn_of_tempered_logprobs(self, sampling: Sampling) -> None:
        differ = self._profile.tempered_logprobs and sampling.logprobs and sampling.temperature not in (0, 1)
        if differ and not self._warned_of_logprobs:
            self._warned_of_logprobs = True
            log.warning(
                "%s reports log-probabilities after temperature, so scores differ from other backends', unless it was "
                "started with SGLANG_RETURN_ORIGINAL_LOGPROB=1.",
                self._name,
            )

    async def _continuation_fields(self, messages: Sequence[Message], prefix: str) -> dict[str, Any]:
        """The `prompt` or `messages` fields that make the model continue its turn after `prefix`."""
        method = self._profile.continuation
        if method is None:
            raise ConfigError(f"{self._name} cannot continue a partial answer: {_NO_CONTINUATION}")
        if isinstance(method, str) and any(message.images for message in messages):
            raise ConfigError(f"{self._name} continues only raw text, which holds no images: use whole samples.")
        if method == "local template":
            return {"prompt": await self._template.render(messages, add_generation_prompt=True) + prefix}
        turns = await encode_messages(messages, native=self._profile.native)
        if method == "server template":
            body = with_extra_body({"model": self._model, "messages": turns}, self._extra_body)
            applied = parse(AppliedTemplate, await self._client.post("../apply-template", body), self._name)
            return {"prompt": applied.prompt + prefix}
        return {"messages": [*turns, {"role": "assistant", "content": prefix}], **method}

    async def _require_grammars(self) -> None:
        """Raise unless the server enforces grammars. No route reports that, so one short request probes it, once."""
        async with self._probe_lock:
            if self._has_grammars is None:
                body = {"model": self._model, "prompt": "Hello", "max_tokens": len(_PROBE_TEXT), "temperature": 0}
                body |= self._profile.grammars["json_schema"](f'{{"enum":[{_PROBE_TEXT}]}}')
                choices = parse(CompletionChunk, await self._client.post("completions", body), self._name).choices
                text = (choices[0].text or "").strip() if choices else ""
                self._has_grammars = bool(text) and _PROBE_TEXT.startswith(text)
        if not self._has_grammars:
            raise ConfigError(f"{self._name} ignores json_schema and regex: start it with a guided_decoding_backend.")

    async def _fetch_version(self) -> str:
        with suppress(NoAccess):  # A gateway may forward only the routes under /v1.
            return parse(ServerVersion, await self._client.get("../version"), self._name).version
        return ""

    async def _fetch_props(self, profile: Profile) -> LlamaCppProps:
        if route := profile.props_route:
            with suppress(NotFound):  # A gateway may forward only the routes under /v1.
                return parse(LlamaCppProps, await self._client.get(route), self._name)
        return LlamaCppProps()
