"""Lets one worker call another, as a judge calls its language model."""

import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager
from typing import TypeAlias

from scaffolding.scheduling.pool import Pool
from scaffolding.scheduling.replica import ReplicaGroup
from scaffolding.scheduling.retry import RetryState
from scaffolding.types.tasks import Delta, GenerateTask
from scaffolding.worker import Emit, Worker

Generate: TypeAlias = Callable[[GenerateTask, Emit], Awaitable[Delta]]


@contextmanager
def scheduled_generate(worker: Worker) -> Iterator[Generate]:
    """The started `worker`'s `generate`, in a form that waits for a slot, as the worker's other roles do."""
    if isinstance(worker, ReplicaGroup):  # A cluster schedules direct calls itself.
        yield worker.generate
        return
    # The caller's own pool bounds how many tasks wait here, and retries them.
    with closing(Pool([worker], max_queued=sys.maxsize, retries=0)) as pool:
        pool.open()
        yield lambda task, emit: pool.call(None, (), lambda _: worker.generate(task, emit), RetryState(0))
