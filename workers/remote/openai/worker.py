"""`OpenAIWorker`: a generator behind an OpenAI-compatible server."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from scaffolding.errors import ConfigError
from scaffolding.types.prompt import ToolSpec
from scaffolding.types.sampling import Sampling
from scaffolding.types.tasks import Delta, GenerateTask
from scaffolding.worker import Capabilities, Emit
from scaffolding.workers.common.identical_samples import notices_identical_samples
from scaffolding.workers.remote.errors import expecting_a_reply
from scaffolding.workers.remote.openai.completion import Completer, Reply, second_try
from scaffolding.workers.remote.openai.defaults import OUR_DEFAULTS, GreedyDetector
from scaffolding.workers.remote.openai.discovery import client_for, discover
from scaffolding.workers.remote.openai.grammar_after_thought import generate_constrained
from scaffolding.workers.remote.openai.hidden_opener import HiddenOpeners
from scaffolding.workers.remote.openai.identity import ServedIdentity
from scaffolding.workers.remote.openai.profiles import PROFILES, check_profile
from scaffolding.workers.remote.openai.prompting.prompts import PreparedPrompt
from scaffolding.workers.remote.openai.protocol.request_constraints import check_constraints, grammar_of
from scaffolding.workers.remote.openai.protocol.response import counts_only
from scaffolding.workers.remote.openai.protocol.schema import CompletionChunk, parse
from scaffolding.workers.remote.openai.served_model import ServedModelWorker
from scaffolding.workers.remote.openai.server import Server, inspect_server
from scaffolding.workers.remote.probing import ask

log = logging.getLogger("scaffolding")

_PROBE_TEXT = "7041"  # A model would not write this after "Hello" unless a grammar forced it.


class OpenAIWorker(ServedModelWorker):
    """Generates on trtllm-serve, vLLM, SGLang, llama.cpp, Ollama, transformers serve, OpenAI or `scaffolding serve`.

    `profile` names the server's dialect of the API. It is detected from /v1/models, as is `model` if the server has
    only one. The key is `api_key`, or else the one in the environment for the worker's role and host. `timeout` is the
    seconds of silence after which a request has stalled; the default adapts to the server. Requests stream, so that a
    long answer can be told from a stall, unless `stream` is False. `tokenizer`, a Hugging Face id or a folder, supplies
    the chat template where the server does not show its prompts. `extra_body` adds fields to each request, and a value
    of None removes one.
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
        timeout: float | None = None,
        stream: bool = True,
        tokenizer: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        check_profile(profile, PROFILES)
        super().__init__(client_for(url, api_key, timeout, headers), profile, model, capacity, extra_body)
        self._stream, self._tokenizer = stream, tokenizer
        self._warned_of_logprobs = False
        self._started: Server | None = None
        self._span_attributes: dict[str, Any] = {}  # Telemetry adds these to the worker's OpenTelemetry spans.

    @property
    def _server(self) -> Server:
        if self._started is None:
            raise ConfigError(f"The worker for {self._name} is not started: use it in a Scaffold, or in async with.")
        return self._started

    async def start(self) -> None:
        client = self._client
        await client.open()
        info = await discover(client, *self._requested)
        shown = client.sanitize(info.model)
        self._name, self._model = f"{shown} at {client.name} ({info.profile})", info.model
        self._started = server = await inspect_server(client, info, self._name, self._tokenizer, self._extra_body)
        self.capabilities = server.capabilities()
        self.capacity = self._capacity or info.capacity or server.props.total_slots or server.profile.capacity
        self._identity = ServedIdentity(client, info, "generator")
        self._completer = Completer(client, server, self._identity, self._extra_body, stream=self._stream)
        self._openers = HiddenOpeners(self._completer)
        self._greedy = GreedyDetector(
            self._completer.decodes_greedily if server.renderer and server.profile.prefill_fields else None
        )
        self._has_grammars: bool | None = None  # This is None until `_require_grammars` has probed the server.
        self._probe_lock = asyncio.Lock()
        self._span_attributes = {
            "gen_ai.provider.name": info.profile,
            "gen_ai.request.model": shown,
            "server.address": client.url.host,
            "server.port": client.url.port,
        }

    def _refuse(self, sampling: Sampling, continues: bool, tools: tuple[ToolSpec, ...]) -> None:
        check_constraints(self._server.profile, self._name, sampling, continues, tools)
        self._server.controls.check(sampling, self._name)

    @notices_identical_samples("Check that the server honours temperature.")
    async def generate(self, task: GenerateTask, emit: Emit) -> Delta:
        self._refuse(task.sampling, bool(task.prefix), task.prompt.tools)
        self._warn_of_tempered_logprobs(task.sampling)
        await self._identity.check()
        probes = self._server.probes
        try:
            with expecting_a_reply():
                return await self._generate(task, emit)
        finally:
            if self._server.probes != probes:  # A probe's tokens belong to no sample, and to no budget.
                emit(Delta(lower_bound=True))

    async def _generate(self, task: GenerateTask, emit: Emit) -> Delta:
        prompt = await self._completer.prepare(task)
        if not grammar_of(task.sampling):
            return await self._sample(task, prompt, emit)
        if self._server.profile.optional_grammars:
            await self._require_grammars()
        return await generate_constrained(self._completer, self._server, task, prompt, emit)

    async def _sample(self, task: GenerateTask, prompt: PreparedPrompt, emit: Emit) -> Delta:
        """Draw a sample, and draw it again if it shows that the server's own defaults are greedy."""
        server, greedy = self._server, self._greedy
        complete: Callable[..., Awaitable[Reply]] = self._completer.complete
        if prompt.opener is None and not server.profile.hides_thoughts:
            complete = self._openers.complete
        if greedy.is_greedy:
            return (await complete(task, prompt, emit, defaults=OUR_DEFAULTS)).last
        last, turn, _ = await complete(task, prompt, emit)
        if server.knows_defaults or server.profile.hides_thoughts or "temperature" in self._extra_body:
            return last
        try:
            is_repeat = await greedy.is_repeat(task, turn.text)
        except BaseException:
            emit(counts_only(last))
            raise
        # An unknown server may be a cache or a stand-in, so there only later samples are corrected.
        if not is_repeat or server.info.profile == "generic":
            return last
        if (again := second_try(task, last)) is None or again.sampling.max_tokens <= last.completion_tokens:
            return last
        emit(counts_only(last))
        return (await complete(again, prompt, emit, defaults=OUR_DEFAULTS)).last

    def _warn_of_tempered_logprobs(self, sampling: Sampling) -> None:
        differ = self._server.profile.tempered_logprobs and sampling.logprobs and sampling.temperature not in (0, 1)
        if differ and not self._warned_of_logprobs:
            self._warned_of_logprobs = True
            log.warning(
                "%s reports log-probabilities after temperature, so scores differ from other backends', unless it was "
                "started with SGLANG_RETURN_ORIGINAL_LOGPROB=1.",
                self._name,
            )

    async def _require_grammars(self) -> None:
        """Raise unless the server enforces grammars. No route reports that, so one short request probes it, once."""
        async with self._probe_lock:
            if self._has_grammars is None:
                body = {"model": self._model, "prompt": "Hello", "max_tokens": len(_PROBE_TEXT), "temperature": 0}
                body |= self._server.profile.grammars["json_schema"](f'{{"enum":[{_PROBE_TEXT}]}}')
                self._server.probes += 1
                reply = await ask(lambda: self._client.post("completions", body))
                choices = parse(CompletionChunk, reply, self._name).choices
                text = (choices[0].text or "").strip() if choices else ""
                self._has_grammars = bool(text) and _PROBE_TEXT.startswith(text)
        if not self._has_grammars:
            raise ConfigError(f"{self._name} ignores json_schema and regex: start it with a guided_decoding_backend.")
