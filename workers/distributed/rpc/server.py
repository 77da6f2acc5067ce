"""The member's end of a link: one worker, shared by its clients."""

import asyncio
import itertools
import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Self

from scaffolding.concurrency import cancel_and_wait
from scaffolding.errors import ConfigError, ScaffoldingError, WorkerError, WorkerLost, WorkerUnavailable
from scaffolding.scheduling.replica import Declined
from scaffolding.types.base import check_count
from scaffolding.types.tasks import Delta, Score
from scaffolding.worker import Worker
from scaffolding.workers.distributed.rpc.errors import failure_of
from scaffolding.workers.distributed.rpc.framing import Complaints, Inbox, Outbox, check_limit, frame_of
from scaffolding.workers.distributed.rpc.messages import (
    MAX_BYTES,
    MAX_RESULT_BYTES,
    REQUEST,
    Beat,
    Cancel,
    Frame,
    Generate,
    Hello,
    Judge,
    Malformed,
    Piece,
    Pulse,
    attempt_of,
    encode,
    printable,
    validated,
)
from scaffolding.workers.distributed.rpc.timeouts import Timing

log = logging.getLogger("scaffolding")

MOST_CLIENTS = 1024


@dataclass(eq=False, slots=True)
class _Job:
    request: Generate | Judge
    deltas: list[Delta] = field(default_factory=list)  # not yet sent
    pieces: int = 0
    task: asyncio.Task[Delta | Score] | None = None
    cancelled: bool = False


class _Session:
    def __init__(self, client: str, outbox: Outbox, read: Callable[["_Session", Frame], None]) -> None:
        self.client = client
        self.outbox = outbox
        self.inbox = Inbox(partial(read, self))
        self.waiting: dict[int, _Job] = {}
        self.running: dict[int, _Job] = {}
        self.quiet = 0  # beats since its last message
        self.turn = 0  # when it last got a slot
        self.dropped = False


class Host:
    """Serves `worker`, which has started and stays the caller's to close. Use it in `async with`.

    Pass every client's messages to `receive`; answers go to `send(client, data)`, where `client` is a `Proxy.client`:
    at most 64 letters, digits, - and _. `hello` is what a client needs for its `Proxy`. In it, `name` tells this member
    from others and `model` is what they have in common; both default to the worker's name.

    The worker never has more than its capacity, and a free slot goes to the waiting client that holds the fewest. The
    work of a client that says goodbye, or is silent for `timing.client_silence`, is cancelled. If the worker raises
    `WorkerLost`, `failed` gets that error as its result: the process should then end, so that it can be restarted.
    """

    def __init__(
        self,
        worker: Worker,
        send: Callable[[str, bytes], object],
        *,
        name: str | None = None,
        model: str | None = None,
        timing: Timing | None = None,
        max_bytes: int = MAX_BYTES,
    ) -> None:
        check_limit(max_bytes)
        check_count(f"The capacity of {worker.name}", worker.capacity)
        self.hello = Hello(
            v=1,
            member=secrets.token_hex(8),
            name=printable(name or worker.name)[:300],
            model=printable(model or worker.name)[:1000],
            capabilities=worker.capabilities,
            capacity=min(worker.capacity, 100_000),
        )
        self.failed: asyncio.Future[WorkerLost] = asyncio.get_running_loop().create_future()
        self._worker, self._send, self._timing, self._max_bytes = worker, send, timing or Timing(), max_bytes
        self._state: Literal["serving", "draining", "closed"] = "serving"
        self._sessions: dict[str, _Session] = {}
        self._tasks: set[asyncio.Task[Delta | Score]] = set()
        self._counter = itertools.count(1)
        self._complain = Complaints(self.hello.name)
        self._timer: asyncio.TimerHandle | None = None

    @property
    def clients(self) -> list[str]:
        return list(self._sessions)

    @property
    def running(self) -> int:
        return len(self._tasks)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def receive(self, data: bytes) -> None:
        """Take one message. It never raises: a malformed one is logged and dropped, and one for another is ignored."""
        try:
            frame = frame_of(data, self._max_bytes)
        except Malformed as reason:
            self._complain(reason)
            return
        if frame.member != self.hello.member or self._state == "closed":
            return
        if (session := self._sessions.get(frame.client)) is None:
            if len(self._sessions) >= MOST_CLIENTS:
                self._complain(Malformed(f"it is from a new client, and there are {MOST_CLIENTS} already"))
                return
            send = partial(self._send, frame.client)
            outbox = Outbox(send, frame.client, frame.member, next(self._counter), self._max_bytes)
            session = self._sessions[frame.client] = _Session(frame.client, outbox, self._read)
            self._timer = self._timer or asyncio.get_running_loop().call_later(self._timing.beat, self._tick)
        session.inbox.put(frame)

    def drop(self, client: str) -> None:
        """Cancel the work of a client that the transport knows to be dead. If it speaks again, it is served again."""
        if session := self._sessions.pop(client, None):
            session.dropped = True
            session.inbox.close()
            for number in [*session.waiting, *session.running]:
                self._cancel(session, number)

    async def drain(self) -> None:
        """Hand back the tasks that have not started, refuse new ones, and return once the rest are given to `send`.

        It has no time limit of its own: use `asyncio.timeout`, and then `close`.
        """
        if self._state == "serving":
            self._state = "draining"
            for session in self._sessions.values():
                self._pulse(session, [])
                for job in session.waiting.values():
                    self._answer(session, job, error=failure_of(Declined("it is draining.")))
                session.waiting.clear()
        while self._tasks:
            await asyncio.wait(self._tasks)
        self._flush()

    async def close(self) -> None:
        """Tell the clients, whose unfinished tasks go to other members, and cancel those tasks here."""
        self._state = "closed"
        if self._timer:
            self._timer.cancel()
        for session in self._sessions.values():
            self._pulse(session, [])
        self._flush()
        for client in self.clients:
            self.drop(client)
        if self._tasks:  # they are cancelled already, and another cancellation would cut their clean-up short
            await asyncio.wait(self._tasks, timeout=self._timing.cancel)
        await cancel_and_wait(self._tasks)

    def _flush(self) -> None:
        for session in list(self._sessions.values()):
            session.outbox.flush()

    def _tick(self) -> None:
        timing = self._timing
        for session in list(self._sessions.values()):
            if session.quiet * timing.beat >= timing.client_silence:
                log.info("The client %s has been silent for %g s.", session.client, timing.client_silence)
                self.drop(session.client)
            session.quiet += 1
        self._timer = asyncio.get_running_loop().call_later(timing.beat, self._tick) if self._sessions else None

    def _read(self, session: _Session, frame: Frame) -> None:
        session.quiet = 0
        for fields in frame.items:
            try:
                item = validated(REQUEST, fields)
            except Malformed as reason:
                self._complain(reason)
                if (number := attempt_of(fields)) is not None:
                    error = failure_of(WorkerError("it cannot read this task: use the same release on both sides."))
                    session.outbox.put(encode(Piece(kind="piece", id=number, n=0, error=error)))
                continue
            if isinstance(item, Generate | Judge):
                self._accept(session, _Job(item))
            elif isinstance(item, Cancel):
                self._cancel(session, item.id)
            elif isinstance(item, Beat):
                held = session.waiting.keys() | session.running.keys()
                for number in held.difference(item.open):
                    self._cancel(session, number)
                self._pulse(session, [number for number in item.open if number not in held])
            else:
                self.drop(session.client)
                break
        self._fill()

    def _pulse(self, session: _Session, unknown: list[int]) -> None:
        session.outbox.put_any_size(encode(Pulse(kind="pulse", state=self._state, unknown=unknown)))

    def _accept(self, session: _Session, job: _Job) -> None:
        number = job.request.id
        if number in session.waiting or number in session.running:
            return
        refusal: WorkerError
        if self.failed.done() and not self.failed.cancelled():
            refusal = self.failed.result()
        elif self._state != "serving":
            refusal = Declined("it is draining.")
        elif len(session.waiting) >= 4 * self.hello.capacity + 64:  # a pool sends no more than the capacity
            refusal = WorkerUnavailable("too many tasks from this client are waiting.")
        else:
            session.waiting[number] = job
            return
        self._answer(session, job, error=failure_of(refusal))

    def _cancel(self, session: _Session, number: int) -> None:
        if job := session.waiting.pop(number, None):
            self._answer(session, job, cancelled=True)
        elif (job := session.running.get(number)) and job.task and not job.cancelled:
            job.cancelled = True
            job.task.cancel()

    def _fill(self) -> None:
        while len(self._tasks) < self.hello.capacity:
            eager = [session for session in self._sessions.values() if session.waiting]
            if not eager:
                return
            session = min(eager, key=lambda each: (len(each.running), each.turn))
            session.turn = next(self._counter)
            number = next(iter(session.waiting))
            job = session.running[number] = session.waiting.pop(number)
            job.task = asyncio.create_task(self._work(session, job))
            job.task.add_done_callback(partial(self._finished, session, job))
            self._tasks.add(job.task)

    async def _work(self, session: _Session, job: _Job) -> Delta | Score:
        request = job.request
        outcome: Delta | Score

        def stream(delta: Delta) -> None:
            if not job.deltas:
                asyncio.get_running_loop().call_soon(self._progress, session, job)
            job.deltas.append(delta)

        if isinstance(request, Judge):
            kind: type[Delta | Score] = Score
            outcome = await self._worker.score(request.task)
        else:
            # Unless someone is reading, the pieces cross with the result: an attempt cut short then leaves no text.
            kind = Delta
            outcome = await self._worker.generate(request.task, stream if request.task.stream else job.deltas.append)
        if not isinstance(outcome, kind):
            raise ConfigError(f"{self._worker.name} must return a {kind.__name__}, not a {type(outcome).__name__}.")
        return outcome

    def _progress(self, session: _Session, job: _Job) -> None:
        if job.deltas and job.request.id in session.running:
            self._answer(session, job)

    def _finished(self, session: _Session, job: _Job, task: asyncio.Task[Delta | Score]) -> None:
        self._tasks.discard(task)
        del session.running[job.request.id]
        if task.cancelled():
            self._answer(session, job, cancelled=True)
        elif error := task.exception():
            if not isinstance(error, ScaffoldingError):
                log.error("%s has a bug.", self._worker.name, exc_info=error)
            elif isinstance(error, WorkerLost) and not self.failed.done():
                self.failed.set_result(error)
            self._answer(session, job, error=failure_of(error))
        elif isinstance(outcome := task.result(), Delta):
            self._answer(session, job, result=outcome)
        else:
            self._answer(session, job, score=outcome)
        self._fill()

    def _answer(self, session: _Session, job: _Job, **fields: Any) -> None:
        if job.deltas:
            fields["deltas"] = job.deltas.copy()
            job.deltas.clear()
        if session.dropped:
            return
        piece = partial(Piece, kind="piece", id=job.request.id, n=job.pieces)
        job.pieces += 1
        try:
            item = encode(piece(**fields))
            fault = f"its answer has more than {MAX_RESULT_BYTES:,} bytes." if len(item) > MAX_RESULT_BYTES else None
        except (ValueError, TypeError):
            item, fault = b"", "its worker emitted something that is not a Delta."
        session.outbox.put_any_size(encode(piece(error=failure_of(WorkerError(fault)))) if fault else item)
