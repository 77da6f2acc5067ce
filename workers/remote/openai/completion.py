"""Sends one task to the server, and asks again where a refusal shows what the server would take."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from scaffolding.errors import ConfigError, NoAccess, RateLimited
from scaffolding.reasoning.formats import THINK, format_in
from scaffolding.reasoning.parser import parse_turn
from scaffolding.types.sampling import Sampling, merged
from scaffolding.types.tasks import Delta, GenerateTask
from scaffolding.worker import Emit
from scaffolding.workers.remote.client import HttpClient
from scaffolding.workers.remote.errors import BadRequest, OverTokenRate, QuotaSpent, ServerError
from scaffolding.workers.remote.openai.identity import ServedIdentity
from scaffolding.workers.remote.openai.profiles import OLLAMA_API
from scaffolding.workers.remote.openai.prompting.prompts import PreparedPrompt, PromptBuilder
from scaffolding.workers.remote.openai.protocol import ollama
from scaffolding.workers.remote.openai.protocol.refusals import refused_field, refused_streaming
from scaffolding.workers.remote.openai.protocol.request import (
    native_fields,
    sampling_fields,
    stops_to_send,
    with_extra_body,
)
from scaffolding.workers.remote.openai.protocol.request_constraints import constraint_fields, grammar_of
from scaffolding.workers.remote.openai.protocol.response import ResponseParser
from scaffolding.workers.remote.openai.protocol.schema import CompletionChunk, parse
from scaffolding.workers.remote.openai.protocol.turn import ThoughtSkipped, TurnStart, TurnText, late_opener
from scaffolding.workers.remote.openai.server import Server
from scaffolding.workers.remote.openai.token_limit import TokenLimit
from scaffolding.workers.remote.probing import ask_if_supported

_MENTIONS_CONSTRAINT = re.compile("schema|grammar|regex|response_format|tool", re.IGNORECASE)
_CONTROL_FIELDS = {"reasoning_effort", "chat_template_kwargs", "think", "thinking"}
# The fields that a server may refuse for one model or route, besides the profile's sampling options.
_OPTIONAL_FIELDS = {"seed", "logprobs", "top_logprobs", *_CONTROL_FIELDS}
_UNSTREAMABLE = frozenset({"tools", "logprobs", "response_format"})  # Some servers stream only without these.
_UNKNOWN_COST = Delta(lower_bound=True)
_RANDOM, _RANDOM_SAMPLES = "Here are some random digits:", 8
_ABOUT_THE_VALUE = re.compile(r"value|one of|(?:must|should) be|does not support ['\"`]", re.IGNORECASE)


class Reply(NamedTuple):
    last: Delta
    turn: TurnText
    ran_to_end: bool  # We have seen all of the turn, even if a stop string has then cut it.


def second_try(task: GenerateTask, last: Delta) -> GenerateTask | None:
    """The task with which to replace a sample that ended with `last`, or None if it cannot be replaced."""
    left = task.sampling.max_tokens - last.completion_tokens  # A budget has reserved no more than the task's limit.
    if task.stream or left <= 0:
        return None
    return task.model_copy(update={"sampling": merged(task.sampling, {"max_tokens": left})})


class Completer:
    """Holds what the server's responses have shown so far."""

    def __init__(
        self,
        client: HttpClient,
        server: Server,
        identity: ServedIdentity,
        extra_body: Mapping[str, Any],
        *,
        stream: bool,
    ) -> None:
        self._client, self._server, self._extra_body, self._stream = client, server, extra_body, stream
        self._identity = identity
        self._thinks_unseen = server.profile.hides_thoughts
        # The fields for streaming that it has refused, by the `_UNSTREAMABLE` fields of the request.
        self._refused_streaming: dict[frozenset[str], set[str]] = {}
        self.prompts = PromptBuilder(client, server, extra_body)
        self._limit = TokenLimit(server.info)
        self.parses_thoughts: bool | None = None  # Whether its chat route has a reasoning parser.
        self._unwanted: list[tuple[str, Any]] = []  # The fields that it has refused and we can do without, by value.

    async def prepare(self, task: GenerateTask) -> PreparedPrompt:
        count = self._server.profile.refuses_long_limits and self._limit.may_not_fit(task)
        return await self.prompts.prepare(task, count=count)

    async def decodes_greedily(self) -> bool:
        """Whether one request, for several short samples of something random, gets the same one each time."""
        profile = self._server.profile
        asked: dict[str, Any] = {"prompt": _RANDOM}
        if profile.needs_defaults:  # Its defaults apply only to a chat.
            turns = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": _RANDOM}]
            asked = {"messages": turns, **(profile.prefill_fields or {})}
        body = {"model": self._server.info.model, **asked, "n": _RANDOM_SAMPLES, "max_tokens": 8}

        async def draw() -> CompletionChunk:
            reply = await self._client.post("chat/completions" if "messages" in body else "completions", body)
            return parse(CompletionChunk, reply, self._server.name)

        self._server.probes += 1
        drawn = await ask_if_supported(draw)
        texts = [(each.text, each.message) for each in drawn.choices or ()] if drawn else []
        return len(texts) == _RANDOM_SAMPLES and all(text == texts[0] for text in texts)

    async def probe(self, task: GenerateTask) -> Reply | None:
        """Complete a task of our own. None if the server refuses it."""

        async def send() -> Reply:
            return await self.complete(task, await self.prepare(task), lambda _: None)

        self._server.probes += 1
        return await ask_if_supported(send)

    async def complete(
        self,
        task: GenerateTask,
        prompt: PreparedPrompt,
        emit: Emit,
        *,
        likely_opener: str = "",
        must_think: bool = False,
        defaults: Mapping[str, Any] | None = None,
    ) -> Reply:
        """`likely_opener` applies if the prompt cannot be seen, and `defaults` replace those of the server."""
        server, controls = self._server, self._server.controls
        if defaults is None:
            defaults = server.defaults if prompt.is_chat else server.raw_defaults
        start = TurnStart(
            opener=likely_opener if prompt.opener is None else prompt.opener,
            format=controls.format or THINK,
            after_opener=controls.after_opener,
            thinks=controls.is_on(task.sampling),
            parsed=self.parses_thoughts if prompt.is_chat and not server.profile.native else False,
            opener_unknown=prompt.opener is None,
            must_think=must_think,
            erased=server.erased,
        )

        emitted = False

        def note(delta: Delta) -> None:
            nonlocal emitted
            emitted |= delta != _UNKNOWN_COST
            emit(delta)

        async def send(limit: int) -> Reply:
            lowered = task
            if limit < task.sampling.max_tokens:
                lowered = task.model_copy(update={"sampling": merged(task.sampling, {"max_tokens": limit})})
            while True:
                body = self._body(lowered, prompt, start, defaults)
                try:
                    return await self._exchange_as_accepted(lowered, body, start, note, lambda: not emitted)
                except (QuotaSpent, OverTokenRate):
                    raise
                except (BadRequest, NoAccess) as error:
                    if emitted or not self._do_without(error, task.sampling, body):
                        self._raise_if_misconfigured(error, task, body)
                        raise

        if server.profile.refuses_long_limits:
            return await self._limit.send(task, prompt.tokens, send, repeatable=lambda: not emitted)
        return await send(task.sampling.max_tokens)

    def _body(
        self, task: GenerateTask, prompt: PreparedPrompt, start: TurnStart, defaults: Mapping[str, Any]
    ) -> dict[str, Any]:
        server, profile, sampling, chat = self._server, self._server.profile, task.sampling, prompt.is_chat
        model = server.info.model
        if sampling.adapter:
            model = profile.adapter_model.format(model=model, adapter=sampling.adapter)
        body = {"model": model, **prompt.fields, **sampling_fields(profile, task, defaults, chat=chat)}
        body |= constraint_fields(profile, server.name, task)
        # A server of ours that does not list `thinks` refuses the fields for thoughts.
        takes_tasks = (listed := server.info.capabilities) is not None and "thinks" in listed.model_fields_set
        if not takes_tasks or "max_tokens" in sampling.model_fields_set:
            body[profile.chat_max_tokens_field if chat else "max_tokens"] = sampling.max_tokens
        if profile.native and task.prefix_ids:
            body["prefix_token_ids"] = task.prefix_ids
        if takes_tasks:
            body |= native_fields(task, chat=chat)
        if server.controls.thinks or not sampling.ignore_eos:  # Otherwise end tokens would fill the text.
            body |= server.special_token_fields
        stops = stops_to_send(profile, sampling, may_think=self._may_think(task, start)) if sampling.stop else ()
        if stops:
            body |= {"stop": stops, **(profile.stop_fields or {})}
            body |= {} if server.renderer else profile.gateway_stop_fields
        if task.stream or self._stream or start.must_think or len(stops) < len(sampling.stop):
            body |= {"stream": True, **profile.stream_fields}
            body |= profile.streamed_logprob_fields if chat and sampling.logprobs else {}
        for name, value in self._unwanted:
            if body.get(name) == value and self._is_optional(name, sampling):
                del body[name]
        return with_extra_body(body, self._extra_body)

    def _may_think(self, task: GenerateTask, start: TurnStart) -> bool:
        turn = parse_turn(task.prefix, start.opener)
        if turn.thought is not None:
            return turn.unclosed is not None
        return start.thinks or not self._server.controls.thinks

    async def _exchange_as_accepted(
        self, task: GenerateTask, body: dict[str, Any], start: TurnStart, emit: Emit, repeatable: Callable[[], bool]
    ) -> Reply:
        """Go without streaming, or without its options, where a model or a gateway refuses them."""
        kind = _UNSTREAMABLE.intersection(body)
        refused = self._refused_streaming.get(kind, set())
        while True:
            sent = {name: value for name, value in body.items() if name not in refused} if refused else body
            try:
                reply = await self._exchange(task, sent, start, emit)
            except (BadRequest, NoAccess, ServerError) as error:
                field = refused_streaming(reason := str(error).removeprefix(self._client.name))
                is_passing = isinstance(error, ServerError) and not re.search("support|[Cc]annot use", reason)
                if field is None or field not in sent or is_passing or not repeatable():
                    raise
                refused = refused | {field, "stream_options"}
            else:
                if refused:  # Only this shows that streaming was what it objected to.
                    self._refused_streaming[kind] = refused
                return reply

    async def _exchange(self, task: GenerateTask, body: dict[str, Any], start: TurnStart, emit: Emit) -> Reply:
        server, chat, streamed = self._server, "messages" in body, "stream" in body
        if "skip_special_tokens" in body and not body.keys().isdisjoint(server.profile.gateway_stop_fields):
            start = replace(start, has_end_token=True)
        parser = ResponseParser(
            task, server.profile, emit, server.name, streamed=streamed, start=start, server_stops=body.get("stop", ())
        )
        route, translated = "chat/completions" if chat else "completions", server.profile is OLLAMA_API
        if translated:
            route, body = ollama.request(body)

        is_silent = not streamed or self._thinks_unseen
        # Our own server notices a stall behind it, so its keep-alives can be believed.
        watch = self._client.traffic.watch(
            task.sampling.max_tokens, is_silent=is_silent, trusts_keep_alive=server.profile.native
        )

        def feed(event: Any) -> bool:
            outputs, model = parser.outputs, parser.model
            hang_up = parser.feed(ollama.as_chunk(event, server.name) if translated else event)
            if parser.outputs != outputs:
                watch.on_output()
            if parser.model != model:
                self._identity.check_reply(parser.model, task.sampling.adapter)
            return hang_up

        try:
            if not streamed:
                feed(await self._client.post(route, body, watch))
            elif (whole := await self._client.stream(route, body, feed, watch)) is not None:
                parser.streamed = False
                feed(whole)
            last = parser.finish()
        except ThoughtSkipped:
            parser.discard()
            raise
        except BaseException as error:
            # The tokens of a failed or cancelled request still count as usage.
            parser.abandon(refused=not parser.outputs and (watch.refused or isinstance(error, RateLimited)))
            raise
        self._thinks_unseen |= parser.has_hidden_thought and not parser.turn.was_parsed
        if chat and not server.profile.native:
            self._learn_from(parser, task, start)
        return Reply(last, parser.turn, parser.ran_to_end)

    def _learn_from(self, parser: ResponseParser, task: GenerateTask, start: TurnStart) -> None:
        turn, sampling = parser.turn, task.sampling
        self.prompts.thought_field = parser.thought_field or self.prompts.thought_field
        if turn.was_parsed:
            self.parses_thoughts = True
        elif self.parses_thoughts is None and start.opener and late_opener(turn.text) and not turn.closer_added:
            self.parses_thoughts = False
        if self._server.controls.thinks or task.prefix or not (sampling.thinking is False or sampling.reasoning_effort):
            return
        # Nothing has shown that the server honours these controls, and the reply may show that it does not.
        tagged = turn.was_parsed or format_in(turn.text) is THINK
        if parser.has_hidden_thought or (tagged and parse_turn(turn.text).thought):
            if sampling.thinking is False:
                raise ConfigError(f"{self._server.name} ignores thinking=False: drop it, or use another model.")
            if ("reasoning_effort", sampling.reasoning_effort) in self._unwanted:
                raise ConfigError(f"{self._server.name} thinks, and refuses reasoning_effort: drop it.")

    def _is_optional(self, field: str, sampling: Sampling) -> bool:
        """Whether a request can go without `field`: a model that does not think ignores the thinking controls."""
        if field == "chat_template_kwargs":
            return sampling.chat_template_kwargs is None and not self._server.controls.thinks
        if field == "reasoning_effort":
            return not self._server.controls.thinks and not self._server.profile.native
        return field in ("temperature", "top_p") and field not in sampling.model_fields_set

    def _do_without(self, error: BadRequest | NoAccess, sampling: Sampling, body: Mapping[str, Any]) -> bool:
        """Note a refused field that later requests can leave out, if that is what `error` is."""
        reason = str(error).removeprefix(self._client.name)
        sent = body.keys() - self._extra_body.keys()
        if "does not support thinking" in reason:  # Ollama's words.
            field: str | None = "reasoning_effort"
        else:
            field = refused_field(reason, sent & {*self._server.profile.options.values(), *_OPTIONAL_FIELDS})
            has_other_spelling = sampling.thinking is False and "chat_template_kwargs" in body
            if field == "reasoning_effort" and _ABOUT_THE_VALUE.search(reason) and not has_other_spelling:
                return False
        if field is None or field not in sent or not self._is_optional(field, sampling):
            return False
        if (field, body[field]) not in self._unwanted:
            self._unwanted.append((field, body[field]))
        return True

    def _raise_if_misconfigured(
        self, error: BadRequest | NoAccess, task: GenerateTask, body: Mapping[str, Any]
    ) -> None:
        """Every sample has the same options, schema and tools, so a refusal of one of those ends the run."""
        reason, sampling = str(error).removeprefix(self._client.name), task.sampling
        constrained = grammar_of(sampling) or task.prompt.tools
        if isinstance(error, BadRequest) and constrained and _MENTIONS_CONSTRAINT.search(reason):
            raise ConfigError(str(error)) from None
        field = refused_field(reason, body.keys() & {*self._server.profile.options.values(), *_OPTIONAL_FIELDS})
        if field is None:
            return
        if field.endswith("logprobs"):
            route = "chat/completions" if "messages" in body else "completions"
            refused, advice = f"logprobs on /{route}", "Drop that option, or score with a reward."
        elif field == "reasoning_effort" and sampling.thinking is not None and sampling.reasoning_effort is None:
            refused, advice = f"thinking={sampling.thinking}", "Drop it, or use another model."
        else:
            refused, advice = field, f"Leave it unset, or pass extra_body={{{field!r}: None}}."
        raise ConfigError(f"{self._server.name} refuses {refused}. {advice} (It{reason})") from None
