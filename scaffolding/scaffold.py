"""The entry point: workers bound to roles, and runs on top of them."""

import asyncio
import secrets
import threading
from collections.abc import AsyncGenerator, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing
from typing import Any, Self, TypeAlias, TypeVar

from scaffolding.answers.kinds import KindLike, resolve
from scaffolding.blocking import BackgroundLoop
from scaffolding.concurrency import cancel_and_wait
from scaffolding.errors import ConfigError, ScaffoldClosed
from scaffolding.rewards import FunctionReward, LogprobReward, RewardFunction
from scaffolding.runtime.budget import Budget, Limits
from scaffolding.runtime.context import Context, Controller, Start
from scaffolding.runtime.result import Result, result_of
from scaffolding.runtime.run import Run, derive_seed
from scaffolding.runtime.telemetry import new_run
from scaffolding.scheduling.backpressure import in_order
from scaffolding.scheduling.scheduler import Scheduler
from scaffolding.types.base import check_controller, check_count, check_type
from scaffolding.types.candidate import Candidate
from scaffolding.types.prompt import Prompt, as_prompt, with_instruction
from scaffolding.types.sampling import Sampling
from scaffolding.worker import Worker

T = TypeVar("T")
Binding: TypeAlias = Worker | Sequence[Worker] | RewardFunction


class Scaffold:
    """Runs controllers on workers. A list of workers is a pool of replicas.

    It starts its workers on entry or on first use, and closes them on exit. `retries` is how often a task is tried
    again after a passing fault; `max_queued` is how many tasks may wait for one pool.
    """

    def __init__(
        self,
        generator: Worker | Sequence[Worker],
        reward: Binding | None = None,
        *,
        roles: Mapping[str, Binding] | None = None,
        retries: int = 3,
        max_queued: int = 100_000,
    ) -> None:
        check_count("retries", retries, least=0)
        check_count("max_queued", max_queued)
        given = {"generator": generator} if reward is None else {"generator": generator, "reward": reward}
        if twice := given.keys() & (roles or {}):
            raise ConfigError(f"The role {min(twice)!r} is given twice: remove it from roles.")
        bindings: dict[str, Binding] = {"reward": LogprobReward(), **given, **(roles or {})}
        pools = {role: _workers(role, binding) for role, binding in bindings.items()}
        self._workers = list({id(worker): worker for pool in pools.values() for worker in pool}.values())
        self._scheduler = Scheduler(pools, max_queued=max_queued, retries=retries)
        self._open_workers = AsyncExitStack()
        self._starting: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._runs: set[asyncio.Task[Any]] = set()
        self._background: BackgroundLoop | None = None
        self._background_lock = threading.Lock()

    async def run(
        self,
        controller: Controller,
        prompt: Start,
        *,
        sampling: Sampling | None = None,
        budget: Budget | None = None,
        seed: int | None = None,
        kind: KindLike = "math",
        instruction: str | None = None,
    ) -> Result:
        """Answer one prompt. Without a `seed` one is drawn, and the result holds it."""
        _check_options(controller, sampling, budget, seed, instruction)
        run = new_run(self._scheduler, secrets.randbits(63) if seed is None else seed, resolve(kind))
        x = _prepared(prompt, instruction)
        return result_of(run, await self._execute(run, controller, x, sampling, budget))

    async def map(
        self,
        controller: Controller,
        prompts: Iterable[Start],
        *,
        sampling: Sampling | None = None,
        budget: Budget | None = None,
        seed: int | None = None,
        kind: KindLike = "math",
        instruction: str | None = None,
        concurrency: int | None = None,
    ) -> AsyncGenerator[Result, None]:
        """Yield a result for each prompt, in order. Each has its own seed and budget.

        Prompts are read only as the generator has room for them, and at most `concurrency` ahead of the reader (by
        default, twice the generator's capacity). An item that fails yields a result whose `stop_reason` is "error".
        """
        _check_options(controller, sampling, budget, seed, instruction)
        if isinstance(prompts, str | Prompt | Candidate):
            raise ConfigError("map takes a list of prompts: use run for one.")
        if concurrency is not None:
            check_count("concurrency", concurrency)
        answer_kind, base = resolve(kind), secrets.randbits(63) if seed is None else seed

        async def item(index: int, prompt: Start) -> Result:
            run = new_run(self._scheduler, derive_seed(base, index), answer_kind)
            try:
                x = _prepared(prompt, instruction)
                return result_of(run, await self._execute(run, controller, x, sampling, budget))
            except ScaffoldClosed:
                raise
            except Exception as error:
                return result_of(run, error)

        await self._start()
        pool = self._scheduler.pool("generator")
        runs = (item(index, prompt) for index, prompt in enumerate(prompts))
        async with aclosing(in_order(runs, pool, concurrency)) as results:
            async for result in results:
                yield result

    def run_sync(self, controller: Controller, prompt: Start, **options: Any) -> Result:
        """`run`, blocking. It also works where an event loop is already running, as in Jupyter."""
        return self._wait(self.run(controller, prompt, **options))

    def map_sync(self, controller: Controller, prompts: Iterable[Start], **options: Any) -> Iterator[Result]:
        """`map`, blocking."""
        results = self.map(controller, prompts, **options)

        async def following() -> Result | None:
            return await anext(results, None)

        # On leaving early, the loop closes the dropped generator, which cancels its runs.
        while result := self._wait(following()):
            yield result

    async def close(self) -> None:
        """End the runs in flight with `ScaffoldClosed`, and close the workers. Closing again does nothing."""
        if self._background and self._starting and self._starting.get_loop() is not asyncio.get_running_loop():
            self.close_sync()
            return
        self._closing = self._closing or asyncio.create_task(self._close())
        if not self._closing.done():
            await asyncio.shield(self._closing)

    def close_sync(self) -> None:
        if self._closing and not self._background:
            return
        try:
            self._wait(self.close())
        finally:
            background, self._background = self._background, None
            if background:
                background.stop()

    async def __aenter__(self) -> Self:
        try:
            await self._start()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __enter__(self) -> Self:
        try:
            self._wait(self._start())
        except BaseException:
            self.close_sync()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.close_sync()

    async def _execute(
        self, run: Run, controller: Controller, x: Prompt | Candidate, sampling: Sampling | None, budget: Budget | None
    ) -> Candidate:
        await self._start()
        run.begin()
        root = Context(run, sampling or Sampling(), Limits().within(budget), "generator", ())
        task = asyncio.create_task(root._drive(controller, x, None))  # its own task, so that `close` can cancel it
        self._runs.add(task)
        try:
            return await task
        except asyncio.CancelledError:
            self._raise_if_closed()
            raise
        finally:
            self._runs.discard(task)
            self._scheduler.forget(run)

    async def _start(self) -> None:
        self._raise_if_closed()
        self._starting = self._starting or asyncio.create_task(self._start_workers())
        if self._starting.get_loop() is not asyncio.get_running_loop():
            raise ConfigError("This scaffold runs on another event loop: use it either with await or with run_sync.")
        try:
            await asyncio.shield(self._starting)  # other runs may be waiting for the same start
        finally:
            self._raise_if_closed()

    def _raise_if_closed(self) -> None:
        caller = asyncio.current_task()
        if self._closing and not (caller and caller.cancelling()):
            raise ScaffoldClosed("The scaffold is closed: keep it open until its runs have ended.") from None

    async def _start_workers(self) -> None:
        # All at once, so that models on one GPU can wait for each other's weights before they size their caches.
        tasks = [asyncio.create_task(self._open_workers.enter_async_context(worker)) for worker in self._workers]
        try:
            await asyncio.gather(*tasks)
            for worker in self._workers:
                check_count(f"The capacity of {worker.name}", worker.capacity)
        except BaseException:
            await cancel_and_wait(tasks)
            await self._open_workers.aclose()
            raise

    async def _close(self) -> None:
        if self._starting and not self._starting.done():
            await cancel_and_wait([self._starting])
        await cancel_and_wait(self._runs)
        self._open_workers.push_async_callback(self._scheduler.sources.close)
        await self._open_workers.aclose()

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        with self._background_lock:
            if self._background is None and (self._closing or self._starting):
                work.close()
                if self._closing:
                    raise ScaffoldClosed("The scaffold is closed: make a new one.")
                raise ConfigError(
                    "This scaffold was started with await: keep awaiting it, or make another to block on."
                )
            background = self._background = self._background or BackgroundLoop()
        return background.wait(work)


def _workers(role: str, binding: Binding) -> list[Worker]:
    members: list[Any] = list(binding) if isinstance(binding, list | tuple) else [binding]
    if members and all(isinstance(member, Worker) for member in members):
        return list({id(member): member for member in members}.values())
    if role != "generator" and callable(binding) and not isinstance(binding, type):
        return [FunctionReward(binding)]
    hint = " For a model name, pass scaffolding.workers.connect(name)." if isinstance(binding, str) else ""
    raise ConfigError(f"The {role} must be a worker or a list of workers, got a {type(binding).__name__}.{hint}")


def _check_options(controller: object, sampling: object, budget: object, seed: object, instruction: object) -> None:
    check_controller(controller)
    check_type("sampling", sampling, Sampling, optional=True)
    check_type("budget", budget, Budget, optional=True)
    check_type("seed", seed, int, optional=True)
    check_type("instruction", instruction, str, optional=True)


def _prepared(prompt: Start, instruction: str | None) -> Prompt | Candidate:
    if not isinstance(prompt, Candidate):
        return with_instruction(as_prompt(prompt), instruction) if instruction else as_prompt(prompt)
    if instruction:
        raise ConfigError("An instruction cannot be added to a candidate, whose text answers its prompt as it was.")
    return prompt
