"""The state of one request, which the event loop and the model's thread share."""

import asyncio
import threading
from contextlib import suppress

from scaffolding.errors import WorkerError
from scaffolding.types.tasks import Delta, GenerateTask
from scaffolding.worker import Emit
from scaffolding.workers.engine.request import Request
from scaffolding.workers.engine.runner.sampling_batch import NOT_FINITE
from scaffolding.workers.engine.scheduler.sequence import TokenLogprobs
from scaffolding.workers.hf_generate.batch import BatchRow, EncodedPrompt


class RequestState:
    """The model's thread appends tokens, and the caller takes them out as deltas.

    The caller builds the deltas itself, so when it is cancelled it can report its usage without waiting for a step.
    """

    prompt: EncodedPrompt  # `prompt` and `request` are set by the model's thread when it tokenizes the task.
    request: Request

    def __init__(self, task: GenerateTask, max_batch: int) -> None:
        self.task = task
        self.max_batch = max_batch  # The largest batch that it may join. A failed batch lowers this.
        self.done = False  # Set when it has finished, failed or been cancelled.
        self._error: BaseException | None = None
        self._started = False
        self._lock = threading.Lock()  # Guards `request`, `done`, `_error` and `_started`.
        self._loop = asyncio.get_running_loop()
        self._updated = asyncio.Event()

    async def result(self, emit: Emit) -> Delta:
        """Emit deltas as they come, and return the last. If cancelled, emit the tokens so far, so that they count."""
        try:
            while True:
                await self._updated.wait()
                self._updated.clear()
                with self._lock:
                    error = self._error
                    ready = self._started and (self.done or self.request.has_output)
                    delta = self.request.take_delta() if ready else None
                if delta and delta.finish_reason:
                    return delta
                if delta:
                    emit(delta)
                if error:
                    raise error
        except asyncio.CancelledError:
            with self._lock:
                self.done = True
                delta = self.request.take_delta() if self._started else None
            if delta:
                emit(delta.model_copy(update={"finish_reason": None}))
            raise
        finally:
            self.done = True

    # The methods below are called on the model's thread.

    @property
    def row(self) -> BatchRow:
        return BatchRow(self.prompt, tuple(self.request.sequence.tokens[len(self.prompt.ids) :]))

    def start(self, *, prefills: bool) -> None:
        """Start counting the prompt in usage. It counts as cached unless this request is the one that `prefills` it."""
        with self._lock:
            sequence = self.request.sequence
            self._started = sequence.started = True
            if prefills:
                sequence.prefilled = sequence.input_length
            self.done |= self.request.finish_reason is not None
        if self.done:
            self.notify()

    def accept(self, token: int, logprobs: TokenLogprobs) -> int | None:
        """Append a sampled token. Return it, or None if the request needs no more."""
        if token == NOT_FINITE:
            self.fail(WorkerError("The model's logits are not finite: try dtype='float32'."))
        with self._lock:
            self.done = self.done or self.request.accept(token, logprobs)
        if self.done or self.task.stream:
            self.notify()
        return None if self.done else token

    def fail(self, error: BaseException) -> None:
        with self._lock:
            if not self.done:
                self.done, self._error = True, error
        self.notify()

    def notify(self) -> None:
        with suppress(RuntimeError):  # The event loop has closed, so nobody is waiting.
            self._loop.call_soon_threadsafe(self._updated.set)
