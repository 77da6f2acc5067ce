"""How a vote's CPU time grows with the number of distinct answers. Name some rows to run only those.

Each figure is from a new process, and includes Math-Verify's process and its start. Linear growth is a ratio of at most
4 in the first table and 10 in the second.
"""

import asyncio
import json
import math
import resource
import subprocess
import sys
import time
from itertools import count, islice, permutations

from scaffolding import Capabilities, Delta, Emit, GenerateTask, Scaffold, Worker
from scaffolding.answers.math import symbolic
from scaffolding.controllers import AdaptiveVote, EarlyStoppingVote, MajorityVote, OnlineDeepConf

ANSWERS = {  # N is a different number in each sample.
    "lines": "y = Nx + 3",
    "parabolas": r"y = \frac{1}{N}x^2 + 3x + \frac{1}{2}",
    "circles": "(x-1)^2 + (y-N)^2 = 25",
    "quadratics": "x^2 + Nx + 1 = 0",
    "waves": r"\sin x + \cos y = \frac{1}{N}",
    "expressions": r"\frac{x+N}{\sqrt{2}}",
    "inequalities": r"-1 < x \le N",
    "intervals": r"(-\infty, 0) \cup [N, \infty)",
    "sets": r"\{-1, 0, N\}",
    "tuples": "(P)",  # P is a different permutation in each sample.
    "matrices": r"\begin{pmatrix} 1 & N \\ 0 & 1 \end{pmatrix}",
    "integers": "N",
    "decimals": "0.N5",
    "text": "route N",
    "json": '{"route": N}',
}
METHODS = {
    "vote": MajorityVote,
    "adaptive": AdaptiveVote,
    "esc": EarlyStoppingVote,
    "deepconf_online": OnlineDeepConf,
}
FORMULAS = list(ANSWERS)[: list(ANSWERS).index("integers")]


class Distinct(Worker):
    """Samples finish one at a time, which is the worst case for a method that decides after each."""

    capabilities = Capabilities(generate=True, sampling=frozenset({"confidence"}))
    capacity = 1

    def __init__(self, name: str, n: int) -> None:
        self._texts = (
            ANSWERS[name].replace("N", str(number)).replace("P", ", ".join(order))
            for number, order in zip(count(2), islice(permutations("1234567"), n), strict=False)
        )
        self._boxed = name != "json"

    async def generate(self, task: GenerateTask, emit: Emit) -> Delta:
        await asyncio.sleep(0)
        text = rf"\boxed{{{next(self._texts)}}}" if self._boxed else next(self._texts)
        return Delta(text=text, completion_tokens=1, confidences=(1.0,) if task.sampling.confidence else None)


async def vote(method: str, name: str, n: int) -> None:
    async with Scaffold(Distinct(name, n)) as scaffold:
        result = await scaffold.run(METHODS[method](n=n), "Q?", kind=name if name in ("text", "json") else "math")
    assert len({each.answer for each in result.candidates}) > n - 8  # ESC takes whole windows.


def measure(method: str, name: str, n: int) -> float:
    """Formulas run once, as a second run would be cached. The others are quick, so they take the best of several."""
    best = math.inf
    for _ in range(1 if name in FORMULAS else 7):
        began = time.process_time()
        asyncio.run(vote(method, name, n))
        best = min(best, time.process_time() - began)
    symbolic._verifier._stop()  # A child's time is counted once it has ended.
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return best + children.ru_utime + children.ru_stime


def table(rows: list[tuple[str, str]], sizes: tuple[int, int]) -> None:
    print(f"{'CPU-seconds':32}{f'n={sizes[0]}':>9}{f'n={sizes[1]}':>9}{'ratio':>7}")
    for method, name in rows:
        if not sys.argv[1:] or name in sys.argv:
            small, large = (
                float(subprocess.check_output([sys.executable, __file__, "--one", json.dumps([method, name, n])]))
                for n in sizes
            )
            print(f"{f'{method}, {name}':32}{small:9.3f}{large:9.3f}{large / small:7.1f}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(measure(*json.loads(sys.argv[2])))
    else:
        table([*(("vote", name) for name in FORMULAS), ("adaptive", "lines")], (64, 256))
        others = [("adaptive", name) for name in ("decimals", "text", "json")]
        table([*((method, "integers") for method in METHODS), *others], (100, 1000))
