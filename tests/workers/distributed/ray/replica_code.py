"""What the tests' replicas run. Workers signal through files in a folder that the test owns."""

import asyncio
import os
import runpy
from pathlib import Path

from scaffolding import Delta, WorkerLost
from scaffolding.testing import ScriptedWorker

SteadyWorker = runpy.run_path(str(Path(__file__).parents[3] / "support" / "faults.py"))["SteadyWorker"]


class Gated(SteadyWorker):
    """From "Question 400" on, a task leaves PID.held and waits for the file "go". A cancelled one says so too."""

    def __init__(self, folder):
        super().__init__(seconds=0.002)
        self.folder = folder

    def mark(self, what):
        (self.folder / f"{os.getpid()}.{what}").touch()

    async def generate(self, task, emit):
        try:
            while int(task.prompt.question.split()[1]) >= 400 and not (self.folder / "go").exists():
                self.mark("held")
                await asyncio.sleep(0.05)
        except asyncio.CancelledError:
            self.mark("cancelled")
            raise
        return await super().generate(task, emit)

    async def close(self):
        self.mark("closed")


class Mortal(SteadyWorker):
    """Its first life ends at its first task, though the process lives, and its second fails to load."""

    def __init__(self, folder):
        super().__init__()
        self.life = len(list(folder.iterdir()))
        (folder / str(self.life)).touch()

    async def start(self):
        if self.life == 1:
            raise MemoryError("the device is still full")

    async def generate(self, task, emit):
        if not self.life:
            raise WorkerLost("the device has failed")
        return Delta(text=f"life {self.life}", finish_reason="end")


def threads(_):
    return f"{os.environ['OMP_NUM_THREADS']} threads, GPUs {os.environ['CUDA_VISIBLE_DEVICES']!r}"


worker = ScriptedWorker(lambda task: "So " * (task.seed % 20) + "the answer is 42")


def length(candidate):
    return len(candidate.text)


gated_here = Gated(Path.cwd())
