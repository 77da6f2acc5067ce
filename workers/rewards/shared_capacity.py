"""One limit for a worker that both the scheduler and another worker call."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from scaffolding.types.tasks import Delta, GenerateTask
from scaffolding.worker import Emit, Worker


class _Gate:
    def __init__(self, worker: Worker) -> None:
        self.inner = worker.generate
        self.shadowed = vars(worker).get("generate")  # None unless the instance had a method of its own
        self.holders = 0
        self._slots = asyncio.Semaphore(worker.capacity)

    async def __call__(self, task: GenerateTask, emit: Emit) -> Delta:
        async with self._slots:
            return await self.inner(task, emit)


@contextmanager
def held_to_capacity(worker: Worker) -> Iterator[None]:
    """While this lasts, `worker.generate` runs at most `capacity` tasks at a time, whoever calls it.

    The scheduler counts only the tasks that it sends itself, so the limit has to sit on the instance. Blocks may
    overlap, and end in any order.
    """
    gate = vars(worker).get("generate")
    if not isinstance(gate, _Gate):
        gate = vars(worker)["generate"] = _Gate(worker)
    gate.holders += 1
    try:
        yield
    finally:
        gate.holders -= 1
        if not gate.holders:
            del vars(worker)["generate"]
            if gate.shadowed:
                vars(worker)["generate"] = gate.shadowed
