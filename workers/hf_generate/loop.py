"""The static-batching loop. A background thread gathers a batch, runs it to the end, and then takes the next."""

import atexit
import logging
import threading
import time
from collections import deque

import torch
from torch import Tensor

from scaffolding.errors import WorkerError, WorkerLost
from scaffolding.workers.common import hub
from scaffolding.workers.hf_generate.batch import BatchRow
from scaffolding.workers.hf_generate.loader import LoadedCheckpoint
from scaffolding.workers.hf_generate.request import RequestState
from scaffolding.workers.hf_generate.sampling import sample_tokens

log = logging.getLogger("scaffolding")

_GATHER_SECONDS = 0.01  # How long to wait for more tasks, since one that just misses a batch waits for all of it.
_PROGRESS_SECONDS = 0.25  # The interval between progress updates for tasks that are not streamed.


class _BatchAborted(BaseException):
    """Raised from a layer's hook to leave a forward pass whose result nobody is waiting for."""


class BatchLoop:
    """Owns the model's thread. Other threads call only `submit`, `release` and `stop`."""

    def __init__(self, checkpoint: LoadedCheckpoint) -> None:
        self.checkpoint = checkpoint
        self._held: list[RequestState] = []  # Submitted, but not yet released.
        self._arrivals: deque[RequestState] = deque()  # Released, but not yet tokenized.
        self._waiting: list[RequestState] = []  # Tokenized and unfinished, oldest first.
        self._batch: list[RequestState] = []
        self._last_progress = 0.0
        self._wakeup = threading.Event()
        self._stop_reason: str | None = None  # Set once the loop takes no more work.
        self._lock = threading.Lock()  # Guards `_held` and `_stop_reason`.
        # Prefilling a prompt with images can take a minute on a CPU, so cancellation is checked before every layer.
        layer_lists = [each for each in checkpoint.runner.model.modules() if isinstance(each, torch.nn.ModuleList)]
        self._hooks = [
            layer.register_forward_pre_hook(self._abort_if_unwanted) for layers in layer_lists for layer in layers
        ]
        self._thread = threading.Thread(target=self._serve, name="scaffolding-transformers", daemon=True)
        self._thread.start()
        atexit.register(self.stop)  # The process aborts if a thread is still inside torch when the interpreter exits.

    def submit(self, state: RequestState) -> None:
        """Queue a request. It is held until `release`, so that requests which arrive together form one batch."""
        with self._lock:
            if self._stop_reason:
                raise WorkerLost(self._stop_reason)
            self._held.append(state)

    def release(self) -> None:
        with self._lock:
            self._arrivals.extend(self._held)
            self._held.clear()
        self._wakeup.set()

    def stop(self) -> None:
        """Fail all unfinished requests, and end the thread. This blocks until the current layer has run."""
        self._shut_down("The worker was closed with work in flight.")
        self._thread.join()
        atexit.unregister(self.stop)

    def _shut_down(self, reason: str) -> None:
        with self._lock:
            self._stop_reason = self._stop_reason or reason
        self.release()

    def _serve(self) -> None:
        try:
            while not self._stop_reason:
                if not (self._waiting or self._arrivals):
                    self._wakeup.wait()
                    self._wakeup.clear()
                time.sleep(_GATHER_SECONDS)
                self._prepare_arrivals()
                if self._waiting:
                    self._run(self._next_batch())
        except BaseException as error:
            log.debug("The model's thread crashed", exc_info=True)
            self._shut_down(f"The worker crashed, and needs replacing: {type(error).__name__}: {error}")
        self.release()
        for state in (*self._waiting, *self._arrivals):
            state.fail(WorkerLost(str(self._stop_reason)))
        for hook in self._hooks:  # The hooks form a reference cycle that would keep the weights alive.
            hook.remove()

    def _prepare_arrivals(self) -> None:
        while self._arrivals and not self._stop_reason:
            if (state := self._arrivals.popleft()).done:
                continue
            try:
                state.prompt, state.request = self.checkpoint.prepare(state.task)
            except Exception as error:
                state.fail(error)
                continue
            if state.request.finish_reason:  # The prefix already fills the context.
                state.start(prefills=False)
            self._waiting.append(state)
        self._waiting = [state for state in self._waiting if not state.done]

    def _next_batch(self) -> list[RequestState]:
        """Take the oldest request, and as many compatible ones as every member's `max_batch` allows."""
        runner, support = self.checkpoint.runner, self.checkpoint.support
        batch = self._waiting[:1]
        key, limit = runner.batch_key(batch[0].row, pad=support.padding), batch[0].max_batch if support.batching else 1
        for state in self._waiting[1:]:
            if len(batch) < min(limit, state.max_batch) and runner.batch_key(state.row, pad=support.padding) == key:
                batch.append(state)
                limit = min(limit, state.max_batch)
        return batch

    def _run(self, batch: list[RequestState]) -> None:
        """Run one batch. Unfinished requests stay in `_waiting`, and resume from their last token in a later batch."""
        checkpoint, rows = self.checkpoint, [state.row for state in batch]
        prefilled: set[BatchRow] = set()
        for state, row in zip(batch, rows, strict=True):
            state.start(prefills=not checkpoint.support.cache_sharing or row not in prefilled)
            prefilled.add(row)
        self._batch = batch
        try:
            steps = checkpoint.context - max(row.length for row in rows)  # Padding uses positions too.
            checkpoint.runner.run(rows, steps, self._sample, share=checkpoint.support.cache_sharing)
        except _BatchAborted:
            pass
        except Exception as error:
            log.debug("A batch of %d failed", len(batch), exc_info=True)
            self._halve_batch(batch, error)
        finally:
            self._batch = []
            self._waiting = [state for state in self._waiting if not state.done]

    def _halve_batch(self, batch: list[RequestState], error: Exception) -> None:
        """After a failure, retry the requests in batches of half the size, and fail those that cannot be retried.

        Repeated halving finds a size that fits in memory, or isolates the one request that causes the error.
        """
        advice = ": shorten the prompt or the answer, or use a smaller model" if _is_out_of_memory(error) else ""
        reason = "ran out of memory" if advice else f"failed with {type(error).__name__}"
        for state in batch:
            state.max_batch = len(batch) // 2
            sequence = state.request.sequence
            can_resume = len(sequence.tokens) <= sequence.input_length or self.checkpoint.support.continuation
            if not (state.max_batch and can_resume):
                state.fail(WorkerError(f"The model {reason} ({hub.first_line(error):.200}){advice}."))

    def _sample(self, running: list[int], logits: Tensor) -> list[int | None]:
        states = [self._batch[at] for at in running]
        sampled = sample_tokens([state.request.sequence for state in states], logits)
        tokens = [state.accept(*each) for state, each in zip(states, sampled, strict=True)]
        if (now := time.monotonic()) > self._last_progress + _PROGRESS_SECONDS:
            self._last_progress = now
            for state in states:
                state.notify()
        self._prepare_arrivals()  # A bad task then fails at once, without waiting for this batch.
        return [None] * len(states) if self._stop_reason else tokens

    def _abort_if_unwanted(self, *_: object) -> None:
        if self._stop_reason or all(state.done for state in self._batch):
            raise _BatchAborted


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
