"""The client's end of a link: one member, as a worker."""

import asyncio
import itertools
import secrets
from collections.abc import Callable
from dataclasses import dataclass

from scaffolding.errors import ConfigError, PromptTooLong, WorkerError, WorkerLost, WorkerUnavailable
from scaffolding.scheduling.cluster import Cluster
from scaffolding.scheduling.replica import Declined
from scaffolding.types.tasks import Delta, GenerateTask, Score, ScoreTask
from scaffolding.worker import Emit, Worker
from scaffolding.workers.distributed.rpc.errors import error_of
from scaffolding.workers.distributed.rpc.framing import Assembly, Complaints, Inbox, Outbox, check_limit, frame_of
from scaffolding.workers.distributed.rpc.messages import (
    MAX_BYTES,
    REPLY,
    Beat,
    Bye,
    Cancel,
    Frame,
    Generate,
    Hello,
    Judge,
    Malformed,
    Part,
    Piece,
    Pulse,
    attempt_of,
    encode,
    parsed,
    printable,
    validated,
)
from scaffolding.workers.distributed.rpc.timeouts import Timing


@dataclass(slots=True)
class _Attempt:
    ended: asyncio.Future[Delta | Score | Exception]  # an error is a value here, since nobody may be left to read it
    emit: Emit | None
    pieces: int = 0


class Proxy(Worker):
    """The member that said `hello`, reached through `send`. Pass each message from it to `receive`.

    `client` is this proxy's address, which the member's `Host` passes to its own `send`. It is random, after an
    optional `prefix`: a transport with one inbox for all its proxies puts that inbox's name there. `client_of` tells
    whose a message is.

    With `cluster`, it joins in `start` (which may raise `ConfigError`), and reports draining and leaving by itself.

    After `timing.silence` without a word, its tasks raise `WorkerLost`, it leaves the cluster and calls `on_silent`.
    It goes on sending heartbeats, and joins again if the member answers, so a frozen member or a broker that comes back
    needs nothing from the transport. `lose` and `close` are final, as is the member's own closing; `lost` then says
    why. A task or result that went missing raises `WorkerUnavailable`, and a task over `max_bytes` `PromptTooLong`.
    """

    def __init__(
        self,
        hello: Hello,
        send: Callable[[bytes], object],
        *,
        cluster: Cluster | None = None,
        timing: Timing | None = None,
        max_bytes: int = MAX_BYTES,
        prefix: str = "",
        on_silent: Callable[[], object] | None = None,
    ) -> None:
        check_limit(max_bytes)
        if len(prefix) > 48 or not all(each.isascii() and (each.isalnum() or each in "-_") for each in prefix):
            raise ConfigError(f"A prefix has at most 48 letters, digits, - and _, got {prefix!r:.60}")
        self.hello = hello
        self.capabilities, self.capacity = hello.capabilities, hello.capacity
        self.client = prefix + secrets.token_hex(8)
        self.lost: str | None = None
        self.silent = False
        self.draining = False
        self._name = printable(hello.name)
        self._cluster, self._timing, self._max_bytes, self._on_silent = (
            cluster,
            timing or Timing(),
            max_bytes,
            on_silent,
        )
        self._outbox = Outbox(send, self.client, hello.member, 0, max_bytes)
        self._inbox, self._epoch, self._seq = Inbox(self._read), 0, -1
        self._assembly = Assembly()
        self._complain = Complaints(self._name)
        self._attempts: dict[int, _Attempt] = {}
        self._ids = itertools.count()
        self._timer: asyncio.TimerHandle | None = None
        self._unanswered = 0  # beats

    @property
    def name(self) -> str:
        return self._name

    @staticmethod
    def client_of(data: bytes) -> str | None:
        """The `client` that a member's message is for, read from its first bytes. `receive` checks the rest."""
        start = data.find(b'"client":"', 0, 32) + 10
        end = data.find(b'"', start, start + 65)
        return data[start:end].decode("ascii", "replace") if start >= 10 and end > 0 else None

    async def start(self) -> None:
        """It never suspends, and does not wait for an answer."""
        if self._timer or self.lost:
            return
        if self._cluster:
            self._cluster.join(self)
        self._beat()

    async def close(self) -> None:
        """Tell the member to drop our work. The message has been given to `send` when this returns."""
        if self._timer and not self.lost:
            self._outbox.put(encode(Bye(kind="bye")))
            self._outbox.flush()
        self.lose("the link was closed")

    def lose(self, reason: str) -> None:
        """The member is gone for good: its tasks raise `WorkerLost`, and it leaves the cluster."""
        self._inbox.skip_gaps()  # results that have arrived still count
        if self.lost:
            return
        self.lost = reason
        if self._timer:
            self._timer.cancel()
        self._abandon(reason)

    def drain(self) -> None:
        """Take no new tasks. The member says so itself, but a transport may hear it first."""
        if not self.draining:
            self.draining = True
            if self._cluster:
                self._cluster.drain(self)

    def receive(self, data: bytes) -> None:
        """Take one message. It never raises: a malformed one is logged and dropped, and one for another is ignored."""
        try:
            frame = frame_of(data, self._max_bytes)
        except Malformed as reason:
            self._complain(reason)
            return
        if self.lost or (frame.client, frame.member) != (self.client, self.hello.member) or frame.epoch < self._epoch:
            return
        if frame.epoch > self._epoch:
            self._inbox.close()
            self._inbox, self._epoch, self._seq = Inbox(self._read), frame.epoch, -1
        self._inbox.put(frame)

    async def generate(self, task: GenerateTask, emit: Emit) -> Delta:
        outcome = await self._ask(Generate(kind="generate", id=next(self._ids), task=task), emit)
        if not isinstance(outcome, Delta):
            raise WorkerError(f"{self.name} answered a generation with a score.")
        return outcome

    async def score(self, task: ScoreTask) -> Score:
        outcome = await self._ask(Judge(kind="score", id=next(self._ids), task=task), None)
        if not isinstance(outcome, Score):
            raise WorkerError(f"{self.name} answered a request for a score with text.")
        return outcome

    async def _ask(self, request: Generate | Judge, emit: Emit | None) -> Delta | Score:
        if self.lost or self.silent:
            raise WorkerLost(f"{self.name} is lost: {self.lost or 'it is silent'}.")
        prompt = request.task.prompt if isinstance(request, Generate) else request.task.candidate.prompt
        if not self.capabilities.images and prompt.images:  # it may have joined after the task was checked
            raise ConfigError(f"{self.name} cannot see images: drop them, or give every member a model that can.")
        item = encode(request)
        if len(item) > self._outbox.room:
            advice = "scale its images down, or save them as JPEG" if prompt.images else "shorten the input"
            raise PromptTooLong(
                f"This task has {len(item):,} bytes, and a message to {self.name} holds {self._outbox.room:,}: "
                f"{advice}."
            )
        attempt = self._attempts[request.id] = _Attempt(asyncio.get_running_loop().create_future(), emit)
        self._outbox.put(item)
        try:
            outcome = await attempt.ended
        except asyncio.CancelledError:
            await self._cancel(request.id, attempt)
            raise
        finally:
            self._attempts.pop(request.id, None)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def _cancel(self, number: int, attempt: _Attempt) -> None:
        if number in self._attempts:
            attempt.ended = asyncio.get_running_loop().create_future()
            self._outbox.put(encode(Cancel(kind="cancel", id=number)))
            await asyncio.wait([attempt.ended], timeout=self._timing.cancel)
        if attempt.ended.done() and attempt.emit and isinstance(last := attempt.ended.result(), Delta):
            attempt.emit(last.model_copy(update={"finish_reason": None}))  # it had finished, and its tokens count

    def _end(self, number: int, outcome: Delta | Score | Exception) -> None:
        if attempt := self._attempts.pop(number, None):
            if attempt.ended.cancelled():  # its task has yet to wake, and will look here
                attempt.ended = asyncio.get_running_loop().create_future()
            attempt.ended.set_result(outcome)

    def _abandon(self, reason: str) -> None:
        if self._cluster:
            self._cluster.leave(self, reason)
        for number in list(self._attempts):
            self._end(number, WorkerLost(f"{self.name} is lost: {reason}."))

    def _beat(self) -> None:
        timing = self._timing
        self._timer = asyncio.get_running_loop().call_later(timing.beat, self._beat)
        newly_silent = not self.silent and self._unanswered * timing.beat >= timing.silence
        if newly_silent:
            self.silent = True
            self._abandon(f"it has been silent for {timing.silence:g} s")
        self._unanswered += 1
        self._outbox.put(encode(Beat(kind="beat", open=list(self._attempts))))
        if newly_silent and self._on_silent:
            self._on_silent()

    def _read(self, frame: Frame) -> None:
        if frame.seq != self._seq + 1:
            self._assembly.reset()
        self._seq = frame.seq
        for fields in frame.items:
            try:
                item = validated(REPLY, fields)
                if isinstance(item, Part) and (whole := self._assembly.add(item)):
                    item = validated(REPLY, fields := parsed(whole))
            except Malformed as reason:
                self._complain(reason)
                if (number := attempt_of(fields)) is not None:
                    advice = "use the same release on both sides"
                    self._end(number, WorkerError(f"The answer from {self.name} cannot be read: {advice}."))
                continue
            if isinstance(item, Piece):
                self._piece(item)
            elif isinstance(item, Pulse):
                self._pulse(item)
        self._unanswered = 0
        if self.silent and not (self.lost or self.draining):
            self.silent = False
            if self._cluster:
                self._cluster.join(self)

    def _piece(self, piece: Piece) -> None:
        if (attempt := self._attempts.get(piece.id)) is None:
            return
        try:
            if piece.n != attempt.pieces:
                raise WorkerUnavailable(f"Part of an answer from {self.name} was lost on the way.")
            attempt.pieces += 1
            if attempt.emit:
                for delta in piece.deltas:
                    attempt.emit(delta)
        except Exception as error:  # also the caller's own, from `emit`, which must not reach the transport
            self._outbox.put(encode(Cancel(kind="cancel", id=piece.id)))
            self._end(piece.id, error)
            return
        if outcome := piece.result or piece.score:
            self._end(piece.id, outcome)
        elif piece.error:
            failure = error_of(piece.error, self.name)
            self._end(piece.id, failure)
            if isinstance(failure, Declined):
                self.drain()
            elif isinstance(failure, WorkerLost):
                self.lose(printable(piece.error.message[:300]).rstrip("."))
        elif piece.cancelled:
            self._end(piece.id, WorkerUnavailable(f"{self.name} dropped the task."))

    def _pulse(self, pulse: Pulse) -> None:
        # Messages keep their order, so the answer to an attempt that ended before this pulse would have come first.
        for number in pulse.unknown:
            self._end(number, WorkerUnavailable(f"A task for {self.name}, or its answer, was lost on the way."))
        if pulse.state == "draining":
            self.drain()
        elif pulse.state == "closed":
            self.lose("it has shut down")
