"""The engine's thread: schedule, run, record."""

import atexit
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
from scaffolding.workers.engine.gil import end_turn, take_turn
from scaffolding.workers.engine.interpreter import responsive_host
from scaffolding.workers.engine.request import Request
from scaffolding.workers.engine.runner.base import ModelRunner, PendingStep
from scaffolding.workers.engine.runner.sampling_batch import NOT_FINITE
from scaffolding.workers.engine.scheduler.scheduler import Scheduler
from scaffolding.workers.engine.scheduler.sequence import Sequence
from scaffolding.workers.engine.stop_filter import StopFilter
from scaffolding.workers.engine.throttle import ReportThrottle

log = logging.getLogger("scaffolding")

# A request's news. An error, or a delta with a finish reason, is the last that is heard of it.
Outputs: TypeAlias = list[tuple[Request, Delta | WorkerError]]

_PROGRESS_SECONDS = 0.25  # between reports on requests that nobody reads as they go
# Streams are reported every step, unless there are so many that the event loop would spend its time on little else.
_SECONDS_PER_STREAM = 0.0002
_SECONDS_PER_PROGRESS = 0.002
# Whenever a sequence joins or leaves, the host plans the whole batch anew. So on a GPU, arrivals join a large batch in
# groups, which then tend to leave together too. This is the longest that they wait, for each running sequence.
_JOIN_SECONDS = 0.0002
_LONGEST_JOIN_SECONDS = 0.1


class Engine:
    """`submit`, `abort`, `wake` and `stop` are for other threads. `deliver` is called here, about once a step."""

    def __init__(
        self, scheduler: Scheduler, runner: ModelRunner, stop_filter: StopFilter, deliver: Callable[[Outputs], None]
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self._stop_filter = stop_filter
        self._deliver = deliver
        self._requests: dict[Sequence, Request] = {}
        self._outputs: Outputs = []
        self._unrecorded: PendingStep | None = None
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
        self._ended: str | None = None  # why it takes no more work
        self._ending = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="scaffolding-engine", daemon=True)
        self._thread.start()
        atexit.register(self.stop)  # a thread that is inside torch when the interpreter ends aborts the process

    def submit(self, request: Request) -> None:
        """An idle engine sleeps on until `wake`, so that requests which arrive together start together."""
        with self._ending:
            if self._ended:
                raise WorkerLost(self._ended)
            self._arrivals.append(request)

    def abort(self, request: Request) -> None:
        self._aborts.append(request)
        self.wake()

    def wake(self) -> None:
        if not self._awake.is_set():
            self._awake.set()

    def stop(self) -> None:
        """Blocks until the current step has ended."""
        self._stopping = True
        self.wake()
        self._thread.join()
        atexit.unregister(self.stop)

    def _serve(self) -> None:
        try:
            with responsive_host() if self.runner.asynchronous else nullcontext():
                self._loop()
        except BaseException as error:
            log.debug("The engine crashed", exc_info=True)
            self._fail_all(f"The engine crashed, and needs a new worker: {type(error).__name__}: {error}", error)
        else:
            self._fail_all("The worker was closed with work in flight.", None)
        finally:
            end_turn()

    def _loop(self) -> None:
        while not self._stopping:
            self._drain_inbox()
            step = self.scheduler.schedule()
            pending = self.runner.launch(step, self._catch_up) if step else None
            if self.runner.asynchronous:  # record step k - 1 while the device runs step k
                pending, self._unrecorded = self._unrecorded, pending
                self._report()  # now, so that the event loop reads the news while we wait, and not while we launch
            if pending:
                self._record(pending)
            if self.runner.asynchronous:
                self._flush()
            else:
                self._report()
            if not (self._requests or self._arrivals or self._unrecorded):
                self._wait(self._awake.wait)
                self._awake.clear()

    def _wait(self, wait: Callable[[], object]) -> None:
        end_turn()
        wait()
        if self.runner.uses_cuda_graphs:  # other runners would keep the turn for most of a step
            take_turn()

    def _drain_inbox(self) -> None:
        aborts = [self._aborts.popleft() for _ in range(len(self._aborts))]  # first, so that each has also arrived
        now, crowd = time.monotonic(), len(self.scheduler.running) if self.runner.asynchronous else 0
        pause = min(_JOIN_SECONDS * crowd, _LONGEST_JOIN_SECONDS)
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
                self._retire(request, request.take_delta())
        if aborts:
            self._flush()  # whoever cancelled is waiting, and need not sit through another step

    def _catch_up(self) -> None:
        pending, self._unrecorded = self._unrecorded, None
        if pending:
            self._record(pending)
        end_turn()  # the grammars' masks come next, which take long and need no GIL

    def _record(self, pending: PendingStep) -> None:
        if pending.done:
            self._wait(pending.done.synchronize)  # the step's one wait for the device
        (tokens, details), batch = pending.results(), pending.step.decode_batch
        alerted = self._stop_filter.raised(tokens, batch.stop_mask)
        alerted[pending.step.exhausted] = True
        quiet = ~alerted
        deque(map(array.append, compress(batch.histories, quiet.tolist()), tokens[quiet].tolist()), maxlen=0)  # in C
        for index, token in zip(alerted.nonzero()[0].tolist(), tokens[alerted].tolist(), strict=True):
            request = self._requests.get(batch.sequences[index])
            if request is None:  # it ended while this step ran
                continue
            try:
                if token == NOT_FINITE:
                    raise WorkerError("The model's logits are not finite: try dtype='float32'.")
                if request.accept(token, details[index]):
                    self._retire(request, request.take_delta())
            except WorkerError as error:
                self._outputs.append((request, request.take_delta()))
                self._retire(request, error.with_traceback(None))

    def _retire(self, request: Request, last: Delta | WorkerError) -> None:
        self.scheduler.remove(request.sequence)
        del self._requests[request.sequence]
        self._streaming.pop(request, None)
        self._outputs.append((request, last))

    def _report(self) -> None:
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
        with self._ending:
            self._ended = reason
        for request in dict.fromkeys([*self._requests.values(), *self._arrivals]):
            error = WorkerLost(reason)
            error.__cause__ = cause
            self._outputs.append((request, error))
        self._flush()
