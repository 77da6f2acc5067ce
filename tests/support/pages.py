"""What runs a manual page's commands and Python blocks, each in a child process."""

import ast
import asyncio
import inspect
import multiprocessing
import os
import runpy
import sys
import tempfile
import time
import types
from contextlib import contextmanager
from pathlib import Path

# Importing these takes longer than most examples do, so the children that load a model are forked from one importer.
WITH_TORCH = multiprocessing.get_context("forkserver")
WITH_TORCH.set_forkserver_preload(
    [
        __name__,
        "transformers.models.llama.modeling_llama",
        "scaffolding.workers.engine.worker",
        "scaffolding.apps.cli.main",
    ]
)
WITHOUT_TORCH = multiprocessing.get_context("spawn")


def command(words):
    """Be the `scaffolding` program."""
    sys.argv = words
    runpy.run_module("scaffolding", run_name="__main__")


def notebook(blocks):
    """As in a notebook, a block may await at its top level, and sees the names of the blocks before it."""
    names = {"__name__": "__main__"}
    for block in blocks:
        outcome = types.FunctionType(compile(block, "<page>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)()
        if inspect.iscoroutine(outcome):
            asyncio.run(outcome)


def _enter(folder, log, target, argument):
    os.chdir(folder)
    for stream in sys.stdout, sys.stderr:
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream.fileno())
    target(argument)


@contextmanager
def child(context, folder, target, argument):
    """Yield the process, and a function that reads its output. It gets SIGTERM at the end, and must exit with 0."""
    with tempfile.NamedTemporaryFile() as log:
        process, output = context.Process(target=_enter, args=(folder, log.name, target, argument)), Path(log.name)
        process.start()
        try:
            yield process, output.read_text
        finally:
            process.terminate()
            process.join(60)
            process.kill()
        assert process.exitcode == 0, output.read_text()


def run(context, folder, target, argument):
    with child(context, folder, target, argument) as (process, output):
        process.join()
        return output()


@contextmanager
def in_background(folder, words, ready):
    """Yield the output of a command that keeps running, once it has printed the line that starts with `ready`."""
    with child(WITH_TORCH, folder, command, words) as (process, output):
        while not any(line.startswith(ready) and line.endswith("\n") for line in output().splitlines(keepends=True)):
            assert process.is_alive(), output()
            time.sleep(0.05)
        yield output()
