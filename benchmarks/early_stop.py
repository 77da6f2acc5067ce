"""Do saved tokens become saved time? A plain vote against an adaptive one, with many questions queued on the engine.

    python benchmarks/early_stop.py                                                  # a GPU
    python benchmarks/early_stop.py --shape 135M --questions 4 --n 16 --tokens 4     # a quick check on a CPU

The weights are random, so an answer is drawn from a hash of the sample's text, with an agreement that each question
fixes. The exit status is 1 if the time ratio is more than 1.25 times the token ratio. The last contested questions
take a few rounds on a nearly idle engine, a fixed cost that weighs more with fewer questions or longer samples.
"""

import argparse
import asyncio
import hashlib
import random
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from scaffolding import Candidate, Context, Controller, Prompt, Sampling, Scaffold
from scaffolding.apps.bench.random_models import random_checkpoint
from scaffolding.apps.bench.shapes import SHAPES
from scaffolding.apps.bench.workloads import word
from scaffolding.controllers import AdaptiveVote, MajorityVote
from scaffolding.workers import TorchWorker
from scaffolding.workers.common.devices import parse_device

TARGET = 1.25
# The chance that a sample gives its question's usual answer, for each of 20 questions in turn. As on MATH-500 with a
# reasoning model, most questions are unanimous and a few are contested.
AGREEMENT = (1, 1, 0.98, 1, 0.9, 1, 1, 0.7, 1, 0.98, 1, 1, 0.4, 1, 1, 0.9, 1, 0.98, 1, 1)
# A kind sees only a turn's text, so each turn opens with a word that stands for its question's agreement.
OPENINGS = {word(100 + at): agreement for at, agreement in enumerate(AGREEMENT)}


class HashedAnswers:
    """A kind that derives a sample's answer from a hash of its text."""

    def extract(self, text: str) -> str:
        rng = random.Random(hashlib.blake2b(text.encode()).digest())
        agrees = rng.random() < OPENINGS[text[: len(word(0))]]
        return "usual" if agrees else rng.choices(["rival", "rare", "rarer"], [4, 2, 1])[0]

    def equivalent(self, a: str, b: str) -> bool:
        return a == b


@dataclass(frozen=True)
class UnevenSample:
    """Samples between 0.5 and 1.5 times `tokens`, because a model with random weights never chooses to stop."""

    tokens: int

    async def __call__(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        return await ctx.generate(prompt, max_tokens=max(1, round(self.tokens * ctx.random.uniform(0.5, 1.5))))


async def measure(
    scaffold: Scaffold, name: str, method: Controller, count: int, args: argparse.Namespace
) -> tuple[float, int]:
    """The seconds and completion tokens of one job. Each job has its own prompts, so none hits another's cache."""
    rng, openings, vocabulary = random.Random(name), list(OPENINGS), range(4, SHAPES[args.shape]["vocab_size"])
    questions = [
        Candidate(prompt=Prompt(token_ids=rng.choices(vocabulary, k=args.prompt)), text=openings[at % len(openings)])
        for at in range(count)
    ]
    began, tokens, read = time.perf_counter(), 0, 0
    sampling = Sampling(temperature=1, top_p=1, top_k=0, ignore_eos=True)
    async for result in scaffold.map(method, questions, sampling=sampling, seed=0, kind=HashedAnswers()):
        if result.errors:
            raise result.errors[-1]
        tokens += result.usage.completion_tokens
        read += len(result.candidates)
    seconds = time.perf_counter() - began
    print(
        f"{name:9}{seconds:8.2f} s {tokens:10} tokens {tokens / seconds:8.0f} a second {read / count:6.1f} samples read"
    )
    return seconds, tokens


async def quotient(folder: Path, args: argparse.Namespace) -> float:
    sample = UnevenSample(args.tokens)
    vote, adaptive = MajorityVote(sample, n=args.n), AdaptiveVote(sample, n=args.n)
    async with Scaffold(TorchWorker(folder, device=args.device)) as scaffold:
        await measure(scaffold, "warm-up", vote, max(1, args.questions // 24), args)
        seconds, tokens = await measure(scaffold, "adaptive", adaptive, args.questions, args)
        vote_seconds, vote_tokens = await measure(scaffold, "vote", vote, args.questions, args)
    time_ratio, token_ratio = seconds / vote_seconds, tokens / vote_tokens
    print(f"time ratio {time_ratio:.3f}, token ratio {token_ratio:.3f}, quotient {time_ratio / token_ratio:.2f}")
    return time_ratio / token_ratio


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="1.5B")
    parser.add_argument("--device")
    parser.add_argument("--weights-dir", type=Path, help="where to keep the random checkpoint between runs")
    parser.add_argument("--questions", type=positive, default=500)
    parser.add_argument("--n", type=positive, default=64, help="the most samples a question")
    parser.add_argument("--prompt", type=positive, default=64, help="tokens in a question")
    parser.add_argument("--tokens", type=positive, default=64, help="mean tokens in a sample")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = random_checkpoint(args.weights_dir or Path(scratch), args.shape, None, parse_device(args.device))
        return int(asyncio.run(quotient(folder, args)) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
