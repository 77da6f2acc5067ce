"""The model's thread: gather a batch, run it to its end, and take the next."""

import atexit
import logging
import threading
import time
from collections import deque

import torch
from torch import Tensor

from scaffolding.errors import WorkerError, WorkerLost
from scaffolding.workers.common import hub
from scaffolding.workers.hf_generate.batch import Row
from scaffolding.workers.hf_generate.loader import Checkpoint
from scaffolding.workers.hf_generate.request import Job
from scaffolding.workers.hf_generate.sampling import draw

log = logging.getLogger("scaffolding")

_GATHER_SECONDS = 0.01  # a task that just misses a batch waits for the whole of it
_PROGRESS_SECONDS = 0.25  # between reports on tasks that nobody reads as they go


class _Abandoned(BaseException):
    """Leaves a forward pass that nobody waits for."""


class Loop:
    """`submit`, `release` and `stop` are for other threads."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._held: list[Job] = []
        self._arrivals: deque[Job] = deque()
        self._waiting: list[Job] = []  # prepared, and oldest first
        self._batch: list[Job] = []
        self._reported = 0.0
        self._awake = threading.Event()
        self._ended: str | None = None  # why it takes no more work
        self._mail = threading.Lock()  # over `_held` and `_ended`
        # Reading a prompt with images can take a CPU a minute, so look up between layers.
        stacks = [each for each in checkpoint.network.model.modules() if isinstance(each, torch.nn.ModuleList)]
        self._hooks = [layer.register_forward_pre_hook(self._check_wanted) for stack in stacks for layer in stack]
        self._thread = threading.Thread(target=self._serve, name="scaffolding-transformers", daemon=True)
        self._thread.start()
        atexit.register(self.stop)  # a thread that is inside torch when the interpreter ends aborts the process

    def submit(self, job: Job) -> None:
        """The job is held until `release`, so that those which arrive together start together."""
        with self._mail:
            if self._ended:
                raise WorkerLost(self._ended)
            self._held.append(job)

    def release(self) -> None:
        with self._mail:
            self._arrivals.extend(self._held)
            self._held.clear()
        self._awake.set()

    def stop(self) -> None:
        """Blocks until the current layer has run."""
        self._end("The worker was closed with work in flight.")
        self._thread.join()
        atexit.unregister(self.stop)

    def _end(self, reason: str) -> None:
        with self._mail:
            self._ended = self._ended or reason
        self.release()

    def _serve(self) -> None:
        try:
            while not self._ended:
                if not (self._waiting or self._arrivals):
                    self._awake.wait()
                    self._awake.clear()
                time.sleep(_GATHER_SECONDS)
                self._prepare_arrivals()
                if self._waiting:
                    self._run(self._next_batch())
        except BaseException as error:
            log.debug("The model's thread crashed", exc_info=True)
            self._end(f"The worker crashed, and needs replacing: {type(error).__name__}: {error}")
        self.release()
        for job in (*self._waiting, *self._arrivals):
            job.fail(WorkerLost(str(self._ended)))
        for hook in self._hooks:  # they hold us, and so the weights, in a cycle
            hook.remove()

    def _prepare_arrivals(self) -> None:
        while self._arrivals and not self._ended:
            if (job := self._arrivals.popleft()).done:
                continue
            try:
                job.prompt, job.request = self.checkpoint.prepare(job.task)
            except Exception as error:
                job.fail(error)
                continue
            if job.request.finish_reason:  # the turn so far fills the context
                job.start(computed=False)
            self._waiting.append(job)
        self._waiting = [job for job in self._waiting if not job.done]

    def _next_batch(self) -> list[Job]:
        """The oldest job, and those that fit in with it."""
        network, traits = self.checkpoint.network, self.checkpoint.traits
        batch = self._waiting[:1]
        kind, most = network.kind(batch[0].row, pad=traits.pads), batch[0].crowd if traits.batches else 1
        for job in self._waiting[1:]:
            if len(batch) < min(most, job.crowd) and network.kind(job.row, pad=traits.pads) == kind:
                batch.append(job)
                most = min(most, job.crowd)
        return batch

    def _run(self, batch: list[Job]) -> None:
        """Jobs that this leaves unfinished are still waiting, and go on from their last token in a later batch."""
        checkpoint, rows = self.checkpoint, [job.row for job in batch]
        read: set[Row] = set()
        for job, row in zip(batch, rows, strict=True):
            job.start(computed=not checkpoint.traits.shares or row not in read)
            read.add(row)
        self._batch = batch
        try:
            steps = checkpoint.context - max(row.length for row in rows)  # padding takes up positions too
            checkpoint.network.run(rows, steps, self._choose, share=checkpoint.traits.shares)
        except _Abandoned:
            pass
        except Exception as error:
            log.debug("A batch of %d failed", len(batch), exc_info=True)
            self._split(batch, error)
        finally:
            self._batch = []
            self._waiting = [job for job in self._waiting if not job.done]

    def _split(self, batch: list[Job], error: Exception) -> None:
        """Halving ends with batches that fit the memory, and with a task that is at fault by itself."""
        advice = ": shorten the prompt or the answer, or use a smaller model" if _is_out_of_memory(error) else ""
        reason = "ran out of memory" if advice else f"failed with {type(error).__name__}"
        for job in batch:
            job.crowd = len(batch) // 2
            sequence = job.request.sequence
            if not job.crowd or (len(sequence.tokens) > sequence.input_length and not self.checkpoint.traits.continues):
                job.fail(WorkerError(f"The model {reason} ({hub.first_line(error):.200}){advice}."))

    def _choose(self, running: list[int], logits: Tensor) -> list[int | None]:
        jobs = [self._batch[at] for at in running]
        drawn = draw([job.request.sequence for job in jobs], logits)
        tokens = [job.accept(*each) for job, each in zip(jobs, drawn, strict=True)]
        if (now := time.monotonic()) > self._reported + _PROGRESS_SECONDS:
            self._reported = now
            for job in jobs:
                job.notify()
        self._prepare_arrivals()  # so that a bad task is refused without waiting for this batch
        return [None] * len(jobs) if self._ended else tokens

    def _check_wanted(self, *_: object) -> None:
        if self._ended or all(job.done for job in self._batch):
            raise _Abandoned


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
