"""`Engine`: the loop on the engine's own thread. Each step schedules a batch, launches it, and commits its tokens."""

import atexit
import copy
import logging
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from itertools import compress
from typing import TypeAlias

from scaffolding.errors import WorkerError, WorkerLost
from scaffolding.types.tasks import Delta
from scaffolding.workers.engine.gil import acquire_launch_lock, release_launch_lock
from scaffolding.workers.engine.interpreter import tuned_interpreter
from scaffolding.workers.engine.request import Request
from scaffolding.workers.engine.runner.base import ModelRunner, PendingStep
from scaffolding.workers.engine.runner.sampling_batch import NOT_FINITE
from scaffolding.workers.engine.scheduler.batch import ForwardBatch
from scaffolding.workers.engine.scheduler.scheduler import Scheduler
from scaffolding.workers.engine.scheduler.sequence import Sequence, TokenLogprobs
from scaffolding.workers.engine.speculation.drafter import Drafter
from scaffolding.workers.engine.stop_filter import StopFilter
from scaffolding.workers.engine.throttle import ReportThrottle

log = logging.getLogger("scaffolding")

# What the engine sends to its client. An error, or a delta with a finish reason, is a request's last output.
Outputs: TypeAlias = list[tuple[Request, Delta | WorkerError]]

_PROGRESS_SECONDS = 0.25  # the least time between two reports on a request that is not streamed
# The least time between reports on different requests. Streams are reported every step, unless there are so many that
# the event loop would do little else.
_SECONDS_PER_STREAM = 0.0002
_SECONDS_PER_PROGRESS = 0.002
# The host plans the whole batch again whenever a sequence joins. With overlap, arrivals therefore join a large batch in
# groups, which also tend to finish together. They wait up to `_JOIN_SECONDS` for each sequence that is running.
_JOIN_SECONDS = 0.0002
_LONGEST_JOIN_SECONDS = 0.1


class Engine:
    """Other threads call `submit`, `abort`, `wake` and `stop`. The engine's thread calls `deliver` about once a step.

    With overlap scheduling, step k is launched before the tokens of step k - 1 are committed, so that a GPU never waits
    for the host. A sequence that ends at step k - 1 then has one position too many, which the scheduler rolls back.
    Drafts follow a sequence's newest token, so steps do not overlap while the drafter is `drafting`.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        runner: ModelRunner,
        drafter: Drafter,
        stop_filter: StopFilter,
        deliver: Callable[[Outputs], None],
        *,
        overlap: bool,
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.drafter = drafter
        self._stop_filter = stop_filter
        self._deliver = deliver
        self._overlap = overlap
        self._requests: dict[Sequence, Request] = {}
        self._outputs: Outputs = []
        self._in_flight: PendingStep | None = None  # with overlap, the step that is launched and not yet committed
        self._scheduled: ForwardBatch | None = None  # the latest step
        self._rolled_back: set[Sequence] = set()  # sequences whose token in the uncommitted step is to be ignored
        self._streaming: dict[Request, None] = {}
        self._streams = ReportThrottle(self._streaming.keys, seconds_each=_SECONDS_PER_STREAM)
        self._progress = ReportThrottle(
            self._requests.values, seconds_each=_SECONDS_PER_PROGRESS, shortest_round=_PROGRESS_SECONDS
        )
        self._last_joined = 0.0
        self._arrivals: deque[Request] = deque()
        self._aborts: deque[Request] = deque()
        self._awake = threading.Event()
        self._stopping = False
        self._exit_reason: str | None = None  # set once the loop has ended
        self._exit_lock = threading.Lock()  # keeps a request from arriving after `_fail_all` has looked
        self._thread = threading.Thread(target=self._run_thread, name="scaffolding-engine", daemon=True)
        self._thread.start()
        atexit.register(self.stop)  # a thread that is inside torch when the interpreter ends aborts the process

    def submit(self, request: Request) -> None:
        """Queue a request. An idle engine sleeps until `wake`, so that requests that arrive together start together."""
        with self._exit_lock:
            if self._exit_reason:
                raise WorkerLost(self._exit_reason)
            self._arrivals.append(request)

    def abort(self, request: Request) -> None:
        self._aborts.append(request)
        self.wake()

    def wake(self) -> None:
        if not self._awake.is_set():
            self._awake.set()

    def stop(self) -> None:
        """End the loop and fail every open request. This blocks until the current step has ended."""
        self._stopping = True
        self.wake()
        self._thread.join()
        atexit.unregister(self.stop)

    def _run_thread(self) -> None:
        try:
            with tuned_interpreter() if self.runner.asynchronous else nullcontext():
                self._loop()
        except BaseException as error:
            log.debug("The engine crashed", exc_info=True)
            self._fail_all(f"The engine crashed, and needs a new worker: {type(error).__name__}: {error}", error)
        else:
            self._fail_all("The worker was closed with work in flight.", None)
        finally:
            release_launch_lock()

    def _loop(self) -> None:
        drafter = self.drafter
        while not self._stopping:
            self._drain_inbox()
            step = self._scheduled = self.scheduler.schedule(drafter.draft if drafter.drafting else None)
            pending = self.runner.launch(step, self._commit_in_flight) if step else None
            if step:
                drafter.launched(step, self.scheduler.config.max_batch)
            if self._overlap:  # commit step k - 1 while the device runs step k
                # Reporting here lets the event loop take the GIL while we wait for the device, and not while we launch.
                self._report_progress()
                previous, self._in_flight = self._in_flight, None
                if previous:
                    self._commit(previous)
                if pending and not (pending.step.drafts or drafter.drafting):
                    pending, self._in_flight = None, pending
            if pending:
                self._commit(pending)
            if self._overlap:
                self._flush()
            else:
                self._report_progress()
            if not (self._requests or self._arrivals or self._in_flight):
                self._wait(self._awake.wait)
                self._awake.clear()

    def _wait(self, wait: Callable[[], object]) -> None:
        """Block in `wait`, and release the launch lock meanwhile, so that the event loop can run (see gil.py)."""
        release_launch_lock()
        wait()
        if self.runner.uses_cuda_graphs:  # without graphs, a launch would hold the lock for most of a step
            acquire_launch_lock()

    def _drain_inbox(self) -> None:
        """Hand new requests to the scheduler, and end the aborted ones."""
        # Aborts are read first, so that each aborted request is among the arrivals below or is known already.
        aborts = [self._aborts.popleft() for _ in range(len(self._aborts))]
        now, running = time.monotonic(), len(self.scheduler.running) if self._overlap else 0
        pause = min(_JOIN_SECONDS * running, _LONGEST_JOIN_SECONDS)
        if self._arrivals and (aborts or now >= self._last_joined + pause):
            self._last_joined = now
            while self._arrivals:
                request = self._arrivals.popleft()
                self._requests[request.sequence] = request
                if request.stream:
                    self._streaming[request] = None
                self.scheduler.add(request.sequence)
        for request in aborts:
            if request.sequence in self._requests:
                request.finish_reason = "pruned"
                self._finish(request, request.take_delta())
        if aborts:
            self._flush()  # the callers who cancelled are waiting, and should not have to wait for another step

    def _commit_in_flight(self) -> None:
        """Commit the previous step in the middle of a launch, since a grammar's next bitmask depends on its tokens."""
        pending, self._in_flight = self._in_flight, None
        if pending:
            self._commit(pending)
        release_launch_lock()  # the bitmasks come next, which take long and do not need the GIL

    def _commit(self, pending: PendingStep) -> None:
        """Append a step's sampled tokens to their sequences, and finish the requests that end or fail."""
        if pending.done:
            self._wait(pending.done.synchronize)  # the only wait for the device in a step
        for scored in pending.prompt_logprobs:
            scored.commit()
        (tokens, logprobs), batch = pending.results(), pending.step.decode_batch
        flagged = self._stop_filter.flagged(tokens, batch.stop_masks)
        flagged[pending.step.exhausted] = True
        if pending.step.drafts:
            self._verify(pending.step, tokens.tolist(), flagged.tolist(), logprobs)
            return
        if ignored := self._rolled_back:
            self._rolled_back = set()
            flagged |= [sequence in ignored for sequence in batch.sequences]
        # Most tokens cannot end their request. This appends them in a loop that runs in C.
        ordinary = ~flagged
        deque(map(array.append, compress(batch.token_arrays, ordinary.tolist()), tokens[ordinary].tolist()), maxlen=0)
        for index, token in zip(flagged.nonzero()[0].tolist(), tokens[flagged].tolist(), strict=True):
            sequence = batch.sequences[index]
            if sequence in self._requests and sequence not in ignored:  # it may have ended while this step ran
                self._accept(sequence, token, logprobs[index], pending.step)
                batch.stop_masks[index] = sequence.stop_mask  # it narrows once no thought can come

    def _verify(
        self, step: ForwardBatch, tokens: list[int], flagged: list[bool], logprobs: list[TokenLogprobs]
    ) -> None:
        """Commit each sequence's tokens for as long as they equal its drafts, which were the inputs for the next."""
        assert step.drafts
        inputs, stop = step.drafts.tokens.tolist(), 0
        for size in step.drafts.sizes:
            sequence, first, stop = step.decode_batch.sequences[stop], stop, stop + size
            for index in range(first, stop):
                if not flagged[index]:
                    sequence.tokens.append(tokens[index])
                elif not self._accept(sequence, tokens[index], logprobs[index], step):
                    break
                if index + 1 == stop or tokens[index] != inputs[index + 1]:
                    self.scheduler.drop_drafts(sequence)
                    break
                sequence.speculated += 1

    def _accept(self, sequence: Sequence, token: int, logprobs: TokenLogprobs, step: ForwardBatch) -> bool:
        """Commit a token that could end its request, and return whether the sequence goes on as it was scheduled."""
        request, params = self._requests[sequence], sequence.params
        try:
            if token == NOT_FINITE:
                self._reject_not_finite(request)
            elif request.accept(token, logprobs):
                self._finish(request, request.take_delta())
            elif sequence.params is not params:
                self._decode_again(sequence, step)
            else:
                return True
        except WorkerError as error:
            self._outputs.append((request, request.take_delta()))
            self._finish(request, error.with_traceback(None))
        return False

    def _decode_again(self, sequence: Sequence, committed: ForwardBatch) -> None:
        """Go on from a sequence's last committed token, since it has gained or lost a grammar at a thought's tag."""
        if sequence in self.scheduler.running:
            self.scheduler.roll_back(sequence)
        if self._scheduled is not None and self._scheduled is not committed:
            self._rolled_back.add(sequence)

    def _reject_not_finite(self, request: Request) -> None:
        """Raise `WorkerError` for a request whose logits were not finite, unless another prompt may be the cause.

        In prefill, a NaN value also reaches the earlier tokens of its chunk, because masking multiplies it by zero. So
        after a failed first decode the cached prefix is suspect, and a request that reused it starts again without it.
        This drops every cached prefix with the same first token, which is costly, but happens only after a NaN.
        """
        sequence, scheduler = request.sequence, self.scheduler
        if len(sequence.tokens) == sequence.input_length:
            scheduler.cache.invalidate(sequence.tokens, sequence.namespace)
            if sequence.prefilled < sequence.num_committed:
                scheduler.remove(sequence, aborted=True)
                # The retry is a new object, so what a step in flight samples for the old one is ignored.
                retry = request.sequence = copy.copy(sequence)
                retry.tokens, retry.namespace, retry.started, retry.prefilled = sequence.tokens[:], object(), False, 0
                self._requests[retry] = self._requests.pop(sequence)
                scheduler.add(retry)
                return
        raise WorkerError("The model's logits are not finite: try dtype='float32'.")

    def _finish(self, request: Request, last: Delta | WorkerError) -> None:
        self.scheduler.remove(request.sequence, aborted=request.finish_reason in ("pruned", None))
        self.drafter.finished(request.sequence)
        del self._requests[request.sequence]
        self._streaming.pop(request, None)
        self._outputs.append((request, last))

    def _report_progress(self) -> None:
        """Send the new tokens of the requests that are due a report, with any other outputs that are waiting."""
        now = time.monotonic()
        for request in (*self._streams.due(now), *self._progress.due(now)):
            if request.has_output and request.sequence in self._requests:
                self._outputs.append((request, request.take_delta()))
        self._flush()

    def _flush(self) -> None:
        if self._outputs:
            outputs, self._outputs = self._outputs, []
            self._deliver(outputs)

    def _fail_all(self, reason: str, cause: BaseException | None) -> None:
        with self._exit_lock:
            self._exit_reason = reason
        for request in dict.fromkeys([*self._requests.values(), *self._arrivals]):
            error = WorkerLost(reason)
            error.__cause__ = cause
            self._outputs.append((request, error))
        self._flush()
