"""Sample several answers to a question, and keep the most common one."""

import argparse

from scaffolding import Sampling, Scaffold
from scaffolding.controllers import MajorityVote
from scaffolding.workers import connect

QUESTION = "Lily has 14 stickers. Max has twice as many. How many stickers does Max have?"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default=QUESTION)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a Hugging Face id or a folder")
    parser.add_argument("-n", type=int, default=8, help="samples")
    parser.add_argument("--max-tokens", type=int, help="the most in one sample (default: enough to finish)")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()

    vote = MajorityVote(n=args.n)
    sampling = Sampling() if args.max_tokens is None else Sampling(max_tokens=args.max_tokens)
    with Scaffold(connect(args.model)) as scaffold:
        result = scaffold.run_sync(vote, args.question, sampling=sampling, seed=args.seed)

    print("Votes:", [candidate.answer for candidate in result.candidates])  # None is an abstention
    print("Answer:", result.answer)
    print(f"Reused {result.usage.cached_tokens} of {result.usage.prompt_tokens} prompt tokens")


if __name__ == "__main__":
    main()
