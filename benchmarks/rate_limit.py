"""How much of a rate limit `scaffolding eval` uses, under default settings, against limiters on loopback.

    python benchmarks/rate_limit.py

The share is the samples served, over what the limit allows between the first request and the last. The four
evaluations run at the same time, each with a limiter of its own.
"""

import argparse
import asyncio
import json
import runpy
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fault_proxy import VOTERS, proxied, read_rows, start_eval, write_questions

LIMITS = runpy.run_path(str(Path(__file__).parents[1] / "tests/support/limits.py"))


async def measure(folder: Path, out: str, accepts: Callable[[float], bool], refusal: str, rate: int) -> dict[str, Any]:
    times = []

    def choose() -> str | None:
        times.append(time.monotonic())
        return None if accepts(times[-1]) else refusal

    async with proxied(choose) as proxy:
        status = await (await start_eval(folder, out, proxy.url)).wait()
    return {
        "exit_status": status,
        "questions_with_failures": sum(bool(row["errors"]) for row in read_rows(folder, out)),
        "samples": proxy.served,
        "refused": proxy.faults.total(),
        "share_of_limit": round(proxy.served / (rate * (times[-1] - times[0])), 3),
    }


async def measure_all(folder: Path, rate: int) -> dict[str, Any]:
    cases = {
        f"{name}, {refusal}": (limiter(), refusal)
        for name, limiter in {
            "token bucket": lambda: LIMITS["token_bucket"](rate, rate),
            "sliding window": lambda: LIMITS["sliding_window"](rate),
        }.items()
        for refusal in ("429", "429 with Retry-After")
    }
    runs = (measure(folder, f"run{index}", *case, rate) for index, case in enumerate(cases.values()))
    return dict(zip(cases, await asyncio.gather(*runs), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rate", type=int, default=10, help="requests a second")
    parser.add_argument("--samples", type=int, default=640, help=f"in votes of {VOTERS}")
    args = parser.parse_args()
    if args.rate < 1 or args.samples < VOTERS:
        parser.error(f"--rate must be at least 1, and --samples at least {VOTERS}")
    with tempfile.TemporaryDirectory() as folder:
        write_questions(Path(folder), args.samples)
        print(json.dumps(asyncio.run(measure_all(Path(folder), args.rate)), indent=2))


if __name__ == "__main__":
    main()
