"""The workers that tests give to `scaffolding join`. They signal through files in the folder where they run."""

import asyncio
import os
from pathlib import Path

from scaffolding import WorkerLost
from scaffolding.testing import ScriptedWorker


def reply(task):
    return f"To {task.prompt.question} with seed {task.seed} I say " + "ho " * 20 + f"and the answer is {task.seed % 7}"


async def script(task):
    """A question "hold X" leaves the file X.PID.started, and waits for X.go, or leaves X.PID.cancelled."""
    verb, _, name = task.prompt.question.partition(" ")
    if verb == "hold":
        Path(f"{name}.{os.getpid()}.started").touch()  # noqa: ASYNC240
        try:
            while not os.path.exists(f"{name}.go"):  # noqa: ASYNC110, ASYNC240
                await asyncio.sleep(0.01)
        except asyncio.CancelledError:
            Path(f"{name}.{os.getpid()}.cancelled").touch()  # noqa: ASYNC240
            raise
    return WorkerLost("the GPU fell off") if verb == "die" else reply(task)


worker = ScriptedWorker(script, capacity=16)


async def length(candidate):
    return len(candidate.text)
