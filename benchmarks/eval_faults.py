"""Runs `scaffolding eval` undisturbed, and again through a faulty proxy, and compares them question by question.

    python benchmarks/eval_faults.py

The proxy answers a share of requests with 429, 5xx, resets, stalls and torn streams, and is down for a while after a
quarter of the samples. The evaluation is killed after half and after three quarters, and resumed. The seed fixes the
order of faults, and timing decides which requests they hit. The exit status is 1 if any result differs.
"""

import argparse
import asyncio
import itertools
import json
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fault_proxy import FAULTS, STALL_SECONDS, VOTERS, Proxy, proxied, read_rows, start_eval, write_questions

COMPARED = ("id", "status", "answer", "correct", "samples", "correct_samples", "total_samples", "cut_off", "text")


def schedule(share: float, seed: int) -> Iterator[str | None]:
    """Faults come in bursts of one to three requests, and every kind has its turn before one repeats."""
    chance = random.Random(seed)
    while True:
        for fault in chance.sample(FAULTS, len(FAULTS)):
            burst = chance.randint(1, 3)
            yield from itertools.repeat(None, round(chance.uniform(0.5, 1.5) * burst / share))
            yield from itertools.repeat(fault, burst)


async def until_served(proxy: Proxy, samples: float, process: asyncio.subprocess.Process) -> None:
    while proxy.served < samples and process.returncode is None:  # noqa: ASYNC110
        await asyncio.sleep(0.005)


async def compare(folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    write_questions(folder, args.samples)
    began = time.monotonic()
    async with proxied(lambda: None) as proxy:
        exits = [await (await start_eval(folder, "undisturbed", proxy.url)).wait()]
    seconds = [time.monotonic() - began]

    async with proxied(schedule(args.share, args.seed).__next__, args.seed) as proxy:
        worker = f"OpenAIWorker({proxy.url!r}, timeout={STALL_SECONDS})"
        (folder / "impatient.py").write_text(f"from scaffolding.workers import OpenAIWorker\nworker = {worker}")
        process = await start_eval(folder, "disturbed", "impatient.py:worker")
        try:
            await until_served(proxy, args.samples / 4, process)
            proxy.stop()
            await asyncio.sleep(args.restart_seconds)
            await proxy.start()
            for share in (0.5, 0.75):
                await until_served(proxy, share * args.samples, process)
                if process.returncode is None:
                    process.kill()
                exits.append(await process.wait())
                process = await start_eval(folder, "disturbed", "impatient.py:worker")
            exits.append(await process.wait())
        finally:
            if process.returncode is None:
                process.kill()
    seconds.append(time.monotonic() - began - seconds[0])

    if exits != [0, -9, -9, 0]:
        logs = "\n".join((folder / f"{out}.log").read_text()[-2000:] for out in ("undisturbed", "disturbed"))
        sys.exit(f"The evaluations exited with {exits}:\n{logs}")
    rows = read_rows(folder, "disturbed")
    expected, got = (
        {row["index"]: [row[name] for name in COMPARED] for row in each}
        for each in (read_rows(folder, "undisturbed"), rows)
    )
    return {
        "questions": len(expected),
        "different": sum(expected.get(index) != got.get(index) for index in range(args.samples // VOTERS)),
        "ever_failed": sum(row["status"] == "failed" for row in rows),
        "faults": dict(sorted(proxy.faults.items())),
        "samples_served": proxy.served,
        "seconds": dict(zip(("undisturbed", "disturbed"), map(round, seconds), strict=True)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=100_000, help=f"in votes of {VOTERS}")
    parser.add_argument("--share", type=float, default=0.005, help="of the requests that meet a fault")
    parser.add_argument("--restart-seconds", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.samples < 100 * VOTERS or not 0 < args.share < 1:
        parser.error(f"--samples must be at least {100 * VOTERS}, and --share between 0 and 1")
    with tempfile.TemporaryDirectory() as folder:
        report = asyncio.run(compare(Path(folder), args))
    print(json.dumps(report, indent=2))
    sys.exit(bool(report["different"]))


if __name__ == "__main__":
    main()
