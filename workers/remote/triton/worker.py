"""`TritonWorker`: a model that NeMo Export-Deploy serves on Triton Inference Server, over KServe v2's HTTP routes."""

import asyncio
import logging
import os
import re
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

from scaffolding.concurrency import cancel_and_wait, in_thread
from scaffolding.errors import ConfigError, Outage, PromptTooLong, ScaffoldingError, WorkerError, WorkerUnavailable
from scaffolding.types.prompt import ToolSpec
from scaffolding.types.sampling import Sampling
from scaffolding.types.tasks import Delta, GenerateTask
from scaffolding.worker import Capabilities, Emit, Worker
from scaffolding.workers.common.identical_samples import notices_identical_samples
from scaffolding.workers.common.sampling_defaults import task_with_defaults
from scaffolding.workers.common.text.thinking import TEMPLATE_OPTIONS
from scaffolding.workers.common.trtllm import PROMPT_TOO_LONG, refused_prompt_length
from scaffolding.workers.remote.client import HttpClient
from scaffolding.workers.remote.credentials import parse_url
from scaffolding.workers.remote.errors import BadRequest, NotFound
from scaffolding.workers.remote.probing import ask
from scaffolding.workers.remote.silence import Watch
from scaffolding.workers.remote.triton.batch_gate import BatchGate
from scaffolding.workers.remote.triton.text import TextProcessor

log = logging.getLogger("scaffolding")

_INPUTS = {"prompts": "BYTES", "max_length": "INT64", "temperature": "FP32", "top_k": "INT64", "top_p": "FP32"}
_OPTIONS = frozenset({"temperature", "top_k", "top_p", "stop"})
_OUTPUT = "sentences"
_MIXED_BATCH = "input are not equal"  # This is in the error for a batch whose requests have different options.
# A server that is restarting says so with a 400 or a 404. The start has shown that the model's name is right.
_NOT_LOADED = re.compile("unknown model|not ready|no available versions", re.IGNORECASE)
_MAX_SHARED_BATCHES = 2  # After long prompts have failed this many of a request's batches, it is sent alone.
_TRACEBACK_LINES = re.compile(r"^(.*Traceback \(most recent call last\):|  .*|At:)$", re.MULTILINE)


class _BatchTooLong(WorkerError):
    """Some prompt of the request's batch was too long."""


class _TritonClient(HttpClient):
    def sanitize(self, text: object) -> str:
        """Drop the frames of a Python traceback, or truncation would cut off the cause, which comes last."""
        return super().sanitize(_TRACEBACK_LINES.sub("", str(text)))


class TritonWorker(Worker):
    """Generates on the deployment at `triton://host:8000/NAME`, or at `https://host/NAME` behind TLS.

    The deployment returns nothing but text. `tokenizer`, the model's id or folder, supplies the chat template and the
    token counts; `?tokenizer=ID` on the URL does the same. Without one, a question is sent as it is, and every byte of
    a reply counts as a token.
    """

    capabilities = Capabilities(generate=True, sampling=_OPTIONS)

    def __init__(
        self,
        url: str,
        *,
        tokenizer: str | os.PathLike[str] | None = None,
        api_key: str | None = None,
        timeout: float | None = None,
    ) -> None:
        base, self._model, named = _parse_triton_url(url)
        self._client = _TritonClient(base, api_key=api_key, timeout=timeout)
        self._tokenizer = named if tokenizer is None else os.fspath(tokenizer)
        self._text = TextProcessor()
        self._gate = BatchGate(self.capacity)
        self._requests: set[asyncio.Task[str]] = set()

    @property
    def name(self) -> str:
        return f"{self._client.name.replace('http://', 'triton://', 1)}/{self._model}"

    async def start(self) -> None:
        await self._client.open()
        try:
            config = await ask(partial(self._client.get, f"v2/models/{self._model}/config"))
        except WorkerUnavailable:
            raise
        except ScaffoldingError as error:
            raise ConfigError(f"Cannot use the model {self._model!r}: {error}") from error
        self.capacity = 2 * self._batch_size(config)  # One batch runs while the next one is queued.
        self._gate = BatchGate(self.capacity)
        if self._tokenizer:
            self._text = await in_thread(partial(TextProcessor.load, self._tokenizer))
        else:
            advice = "add ?tokenizer=MODEL_ID to its URL"
            log.warning("%s applies no chat template, and counts bytes as tokens: %s.", self.name, advice)
        text = self._text
        self.capabilities = Capabilities(
            generate=True,
            continuation=text.can_continue,
            thinks=text.thinks,
            sampling=_OPTIONS | TEMPLATE_OPTIONS if text.thinking else _OPTIONS,
            defaults=text.defaults,
        )

    async def model_identity(self) -> dict[str, str]:
        return {"served model": self._model}  # A deployment says nothing of its weights.

    async def close(self) -> None:
        await cancel_and_wait(self._requests)
        await self._client.close()

    def _refuse(self, sampling: Sampling, continues: bool, tools: tuple[ToolSpec, ...]) -> None:
        if self._text.thinking:
            self._text.thinking.variables(sampling)

    @notices_identical_samples("Export-Deploy 0.2.1 and 0.3.1 ignore temperature: deploy with 0.5.0.")
    async def generate(self, task: GenerateTask, emit: Emit) -> Delta:
        prompt, start = self._text.render(task)
        sampling = task_with_defaults(task, self._text.defaults).sampling
        # The library lowers this to what the prompt leaves. If we did, prompts of different lengths could not batch.
        limit = min(sampling.max_tokens, self._text.context)
        # All four options are always sent, because requests with different sets of inputs cannot share a batch either.
        options = {"max_length": limit} | sampling.model_dump(include={"temperature", "top_k", "top_p"})
        reply = await self._reply_to(prompt, options, emit)
        delta = self._text.to_delta(reply, sampling, start, self._text.prompt_tokens(prompt))
        # The deployment reports no counts, and ours miss special tokens.
        return delta.model_copy(update={"thought_opener": start.opener or task.thought_opener, "lower_bound": True})

    async def _reply_to(self, prompt: str, options: Mapping[str, Any], emit: Emit) -> str:
        """One long prompt fails its whole batch with the same error, so a prompt is blamed only if it fails alone."""
        for _ in range(_MAX_SHARED_BATCHES):
            try:
                return await self._send(tuple(options.values()), prompt, options, emit)
            except _BatchTooLong as error:
                if self._may_have_caused(error, prompt):
                    break
        try:
            return await self._send(object(), prompt, options, emit)
        except _BatchTooLong as error:
            if self._may_have_caused(error, prompt):
                raise PromptTooLong(f"{error}: shorten the prompt, or deploy with a higher limit.") from None
            raise WorkerUnavailable(f"{self.name} batched this request with a prompt that is too long.") from error

    def _may_have_caused(self, error: _BatchTooLong, prompt: str) -> bool:
        return self._text.max_prompt_tokens(prompt) >= (refused_prompt_length(str(error)) or 0)

    async def _send(self, batch_key: Hashable, prompt: str, options: Mapping[str, Any], emit: Emit) -> str:
        """Send one request. It shares a batch with only those of our requests that have the same key."""
        gate = self._gate
        await gate.acquire(batch_key)
        # Triton keeps running a request whose client has disconnected. So a cancelled request stays open in a task of
        # its own, and holds the gate until it is answered.
        watch = self._client.traffic.watch(options["max_length"], is_silent=True)  # It answers a whole batch at once.
        request = asyncio.create_task(self._infer({"prompts": prompt, **options}, watch))
        self._requests.add(request)
        request.add_done_callback(partial(self._on_request_done, gate))
        try:
            return await asyncio.shield(request)
        except asyncio.CancelledError:
            emit(Delta(prompt_tokens=self._text.prompt_tokens(prompt), completion_tokens=options["max_length"]))
            raise
        except WorkerError:
            if not watch.refused:
                emit(Delta(lower_bound=True))
            raise

    def _on_request_done(self, gate: BatchGate, request: asyncio.Task[str]) -> None:
        self._requests.discard(request)
        gate.release()
        if not request.cancelled():
            request.exception()  # If the caller was cancelled, asyncio would log the error as never retrieved.

    async def _infer(self, values: Mapping[str, Any], watch: Watch) -> str:
        inputs = [
            {"name": name, "shape": [1, 1], "datatype": _INPUTS[name], "data": [values[name]]} for name in _INPUTS
        ]
        try:
            reply = await self._client.post(f"v2/models/{self._model}/infer", {"inputs": inputs}, watch)
        except ScaffoldingError as error:
            # The deployment refuses these batches with a 500, before it generates.
            watch.refused |= _MIXED_BATCH in str(error) or bool(PROMPT_TOO_LONG.search(str(error)))
            if _MIXED_BATCH in str(error):
                raise WorkerUnavailable(f"{self.name} batched this request with another client's options.") from error
            if PROMPT_TOO_LONG.search(str(error)):
                raise _BatchTooLong(str(error)) from error
            if isinstance(error, BadRequest | NotFound) and _NOT_LOADED.search(str(error)):
                raise Outage(str(error)) from error
            raise
        watch.on_output()
        match reply:
            case {"outputs": [{"name": str(name), "data": [str(text)]}]} if name == _OUTPUT:
                return text
        raise WorkerError(f"{self.name} sent no {_OUTPUT!r} text: {self._client.sanitize(reply)}")

    def _batch_size(self, config: Any) -> int:
        match config:
            case {"input": list(inputs), "output": list(outputs), "max_batch_size": int(size)} if size > 0:
                tensors = {tensor.get("name") for tensor in (*inputs, *outputs) if isinstance(tensor, dict)}
                if not (missing := {*_INPUTS, _OUTPUT} - tensors):
                    return size
                fault = f"it lacks the tensors {', '.join(sorted(missing))}"
            case _:
                fault = "its config is not that of a batching Triton model"
        raise ConfigError(f"{self.name} is not a NeMo Export-Deploy language model: {fault}.")


def _parse_triton_url(url: str) -> tuple[str, str, str | None]:
    """The server's URL, the model's name, and the tokenizer if the URL names one."""
    form = ConfigError("A Triton URL looks like triton://host:8000/NAME, with any password in it percent-encoded.")
    if not isinstance(url, str):
        raise form
    scheme, _, rest = url.partition("://")
    try:
        parsed = parse_url(f"http://{rest}" if scheme.lower() == "triton" else url)
    except ConfigError:
        raise form from None
    *mount, model = parsed.path.rstrip("/").split("/")
    if not model:
        raise form
    if scheme.lower() == "triton" and parsed.explicit_port is None:
        parsed = parsed.with_port(8000)
    base = parsed.with_path("/".join(mount)).with_query(parsed.without_query_params("tokenizer").query)
    return str(base), model, parsed.query.get("tokenizer")
