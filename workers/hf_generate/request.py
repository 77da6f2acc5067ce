"""A task that the event loop and the model's thread both hold."""

import asyncio
import threading
from contextlib import suppress

from scaffolding.errors import WorkerError
from scaffolding.types.tasks import Delta, GenerateTask
from scaffolding.worker import Emit
from scaffolding.workers.engine.request import Request
from scaffolding.workers.engine.runner.sampling_batch import NOT_FINITE
from scaffolding.workers.engine.scheduler.sequence import TokenLogprobs
from scaffolding.workers.hf_generate.batch import Encoded, Row


class Job:
    """The thread adds tokens, and the caller takes them out. So a cancelled caller never waits for the model."""

    prompt: Encoded  # these two once it is prepared
    request: Request

    def __init__(self, task: GenerateTask, crowd: int) -> None:
        self.task = task
        self.crowd = crowd  # the largest batch that it may be in
        self.done = False  # it takes no more tokens
        self._error: BaseException | None = None
        self._started = False
        self._lock = threading.Lock()  # over `request` and the three above
        self._loop = asyncio.get_running_loop()
        self._news = asyncio.Event()

    async def outcome(self, emit: Emit) -> Delta:
        try:
            while True:
                await self._news.wait()
                self._news.clear()
                with self._lock:
                    error = self._error
                    due = self._started and (self.done or self.request.has_output)
                    delta = self.request.take_delta() if due else None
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

    # The rest is for the model's thread.

    @property
    def row(self) -> Row:
        return Row(self.prompt, tuple(self.request.sequence.tokens[len(self.prompt.ids) :]))

    def start(self, *, computed: bool) -> None:
        """From here on its prompt counts as used: as cached, unless it is `computed` for this job."""
        with self._lock:
            sequence = self.request.sequence
            self._started = sequence.started = True
            if computed:
                sequence.prefilled = sequence.input_length
            self.done |= self.request.finish_reason is not None
        if self.done:
            self.notify()

    def accept(self, token: int, details: TokenLogprobs) -> int | None:
        """Returns the token, or None if the job needs no more."""
        if token == NOT_FINITE:
            self.fail(WorkerError("The model's logits are not finite: try dtype='float32'."))
        with self._lock:
            self.done = self.done or self.request.accept(token, details)
        if self.done or self.task.stream:
            self.notify()
        return None if self.done else token

    def fail(self, error: BaseException) -> None:
        with self._lock:
            if not self.done:
                self.done, self._error = True, error
        self.notify()

    def notify(self) -> None:
        with suppress(RuntimeError):  # the loop has closed, and the caller is gone
            self._loop.call_soon_threadsafe(self._news.set)
