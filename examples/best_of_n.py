"""Sample several sentences, and keep the one that a plain function scores highest."""

import argparse
import asyncio
import re

from scaffolding import Candidate, Sampling, Scaffold
from scaffolding.controllers import BestOfN
from scaffolding.workers import connect


def coverage(candidate: Candidate, words: list[str]) -> float:
    """The share of `words` that the text uses."""
    used = set(re.findall(r"\w+", candidate.final_text.lower()))
    return sum(word.lower() in used for word in words) / len(words)


async def write(args: argparse.Namespace) -> None:
    method, sampling = BestOfN(n=args.n), Sampling(max_tokens=args.max_tokens)
    prompt = f"Write one sentence that uses all of these words: {', '.join(args.words)}."
    async with Scaffold(connect(args.model), reward=lambda candidate: coverage(candidate, args.words)) as scaffold:
        result = await scaffold.run(method, prompt, sampling=sampling, seed=args.seed, kind="text")

    for candidate in result.candidates:
        print(f"{candidate.score:.2f}  {candidate.final_text!r}")
    print(f"Best: {result.score:.2f}  {result.final_text!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=["dog", "river", "moon", "bread"], help="what a sentence must use")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a Hugging Face id or a folder")
    parser.add_argument("-n", type=int, default=8, help="samples")
    parser.add_argument("--max-tokens", type=int, default=48, help="the most in one sample")
    parser.add_argument("--seed", type=int, default=1)
    asyncio.run(write(parser.parse_args()))


if __name__ == "__main__":
    main()
