"""Sample several programs, and keep the one that passes most of your tests.

THIS RUNS CODE THAT A MODEL WROTE, AND IT IS NO SANDBOX. The code has limits on time and memory, but it can read and
change your files and use the network, as you can. Use a container or a machine that you can throw away.
"""

import argparse
import ast
import asyncio
import os
import re
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from scaffolding import Candidate, Sampling, Scaffold
from scaffolding.controllers import BestOfN
from scaffolding.workers import connect

TASK = "Write a Python function is_even(n) that returns whether the integer n is even."
TESTS = """
from solution import is_even
def test_even(): assert is_even(4) is True
def test_odd(): assert is_even(7) is False
def test_negative(): assert is_even(-2) is True
"""
# Each pass leaves a file, so a program that merely exits with status 0 passes nothing.
RUNNER = """
import contextlib, pathlib, resource, sys
size, seconds, *names = sys.argv[1:]
for limit, most in (resource.RLIMIT_AS, size), (resource.RLIMIT_FSIZE, size), (resource.RLIMIT_CPU, seconds):
    resource.setrlimit(limit, (int(most), int(most)))
import checks
for name in names:
    with contextlib.suppress(Exception):
        getattr(checks, name)()
        pathlib.Path(name + ".passed").touch()
"""


def names_in(tests: str) -> list[str]:
    functions = [node.name for node in ast.parse(tests).body if isinstance(node, ast.FunctionDef)]
    return [name for name in functions if name.startswith("test")]


async def share_passed(text: str, tests: str, seconds: int, megabytes: int) -> float:
    block = re.search(r"```\w*\n(.*?)(?:```|\Z)", text, re.DOTALL)
    names = names_in(tests)
    with tempfile.TemporaryDirectory() as folder:
        for name, source in {"solution": block[1] if block else text, "checks": tests, "runner": RUNNER}.items():
            Path(folder, f"{name}.py").write_text(source, "utf-8", "replace")  # noqa: ASYNC240
        command = [sys.executable, "runner.py", str(megabytes << 20), str(seconds), *names]
        silent = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.DEVNULL)
        process = await asyncio.create_subprocess_exec(*command, cwd=folder, env={}, start_new_session=True, **silent)
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), seconds)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
        return sum(Path(folder, f"{name}.passed").exists() for name in names) / len(names)  # noqa: ASYNC240


async def write(args: argparse.Namespace, tests: str) -> None:
    cores = asyncio.Semaphore(os.cpu_count() or 1)  # so that no program spends its seconds waiting for the others

    async def passed(candidate: Candidate) -> float:
        async with cores:
            return await share_passed(candidate.final_text, tests, args.seconds, args.megabytes)

    sampling = Sampling(max_tokens=args.max_tokens)
    async with Scaffold(connect(args.model), reward=passed) as scaffold:
        result = await scaffold.run(BestOfN(n=args.n), args.task, sampling=sampling, seed=args.seed, kind="text")

    print("Shares passed:", [round(candidate.score or 0.0, 2) for candidate in result.candidates])
    print(f"Best: {result.score:.2f}")
    print("".join(char if char.isprintable() or char in "\n\t" else repr(char)[1:-1] for char in result.final_text))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", nargs="?", default=TASK)
    parser.add_argument("--tests", type=Path, help="a file of plain test_ functions that imports from `solution`")
    parser.add_argument("--run-model-code", action="store_true", help="consent to run it, with your own rights")
    parser.add_argument("--seconds", type=int, default=10, help="for all the tests of one program")
    parser.add_argument("--megabytes", type=int, default=512, help="of memory for one program, enforced on Linux")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a Hugging Face id or a folder")
    parser.add_argument("-n", type=int, default=8, help="samples")
    parser.add_argument("--max-tokens", type=int, default=128, help="the most in one sample")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    if not args.run_model_code:
        parser.error("this runs code that a model wrote, and is no sandbox. Pass --run-model-code to consent.")
    if args.task != TASK and not args.tests:
        parser.error("a task of your own needs --tests")
    if min(args.seconds, args.megabytes) < 1:
        parser.error("--seconds and --megabytes must be at least 1")
    try:
        tests = args.tests.read_text("utf-8") if args.tests else TESTS
        if not names_in(tests):
            parser.error("--tests has no function whose name begins with test")
    except (OSError, SyntaxError, ValueError) as error:
        parser.error(f"--tests cannot be read: {error}")
    asyncio.run(write(args, tests))


if __name__ == "__main__":
    main()
