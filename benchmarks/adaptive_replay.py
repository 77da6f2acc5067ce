"""Early stopping against a plain vote on recorded samples, with time simulated from their token counts.

    python benchmarks/adaptive_replay.py FILE... [--limit QUESTIONS]

A file is in the format of the `replay:` worker, with gold answers and at least `--n` samples a question. Every sample
decodes at the same rate however many run, so latency is that of an idle engine. Tokens include those of cancelled
samples, up to the moment of cancelling.
"""

import argparse
import asyncio
import selectors
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from scaffolding import Controller, Scaffold, ScaffoldingError
from scaffolding.answers.grouping import group
from scaffolding.answers.kinds import resolve_kind
from scaffolding.controllers import AdaptiveVote, EarlyStoppingVote, MajorityVote
from scaffolding.workers import ReplayWorker
from scaffolding.workers.replay.format import Row
from scaffolding.workers.replay.recordings import Recordings


@dataclass
class Totals:
    right: int = 0
    read: int = 0  # The number of samples that the methods read.
    tokens: int = 0
    seconds: float = 0.0


class _Clock(selectors.DefaultSelector):
    """A selector that advances simulated time to the next timer instead of waiting for it."""

    now = 0.0

    def select(self, timeout: float | None = None) -> Any:
        self.now += timeout or 0
        return super().select(None if timeout is None else 0)


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._clock = _Clock()
        super().__init__(self._clock)

    def time(self) -> float:
        # Time is rounded to microseconds, or float error could leave a timer for ever just ahead of the clock.
        return round(self._clock.now, 6)


async def _block_on(verdict: Future[Any]) -> Any:
    return verdict.result()


async def is_right(answer: str | None, row: Row) -> bool:
    """Grade by grouping, as `eval` does. `answers.equivalent` has a deadline, which a busy machine could miss."""
    return await group(resolve_kind("math"), [str(row.answer), answer]) == [[0, 1]]


def compare(path: Path, methods: Sequence[Controller], rows: Sequence[Row]) -> list[Totals]:
    # Formulas are compared in another process. The loop must block on that, or simulated time would advance meanwhile.
    with patch("asyncio.wrap_future", _block_on), asyncio.Runner(loop_factory=_VirtualLoop) as runner:
        return runner.run(_compare(path, methods, rows))


async def _compare(path: Path, methods: Sequence[Controller], rows: Sequence[Row]) -> list[Totals]:
    now, totals = asyncio.get_running_loop().time, [Totals() for _ in methods]
    async with Scaffold(ReplayWorker(path, tokens_per_second=64)) as scaffold:
        for row in rows:
            for method, total in zip(methods, totals, strict=True):
                began = now()
                result = await scaffold.run(method, row.question, seed=0)
                total.seconds += now() - began
                total.right += await is_right(result.answer, row)
                total.read += len(result.candidates)
                total.tokens += result.usage.completion_tokens
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--n", type=int, default=64, help="the most samples a question")
    parser.add_argument("--limit", type=int, help="only the first questions of each file")
    args = parser.parse_args()
    try:
        methods = {
            "vote": MajorityVote(n=args.n),
            "adaptive": AdaptiveVote(n=args.n),
            "esc": EarlyStoppingVote(n=args.n),
        }
        for path in args.files:
            rows = list(Recordings(path).rows())[: args.limit]
            if not rows or any(row.answer is None for row in rows):
                parser.error(f"{path} needs at least one question, and a gold answer for each")
            totals = compare(path, list(methods.values()), rows)
            print(f"{path.name}: {len(rows)} questions\n  method    accuracy  samples read  token ratio  latency ratio")
            for name, total in zip(methods, totals, strict=True):
                print(
                    f"  {name:8} {total.right / len(rows):9.1%} {total.read / len(rows):13.1f}"
                    f" {total.tokens / totals[0].tokens:12.3f} {total.seconds / totals[0].seconds:14.3f}",
                    flush=True,
                )
    except ScaffoldingError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
