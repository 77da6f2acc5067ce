"""A controller of your own: trust two samples that agree, and pay for a vote only when they do not.

The command line can load it too: scaffolding ask QUESTION --controller examples/own_controller.py:agree_or_vote
"""

import argparse

from scaffolding import Candidate, Context, Prompt, Sampling, Scaffold
from scaffolding.controllers import MajorityVote, Sample
from scaffolding.workers import connect

QUESTION = "A bus has 18 passengers. Then 15 more get on. How many passengers are on the bus?"


async def agree_or_vote(ctx: Context, prompt: Prompt | Candidate) -> Candidate:
    pair = await ctx.gather(Sample(), [prompt] * 2)
    if any(len(group) == 2 for group in await ctx.group(pair)):
        return pair[0].among(pair)
    return await ctx.run(MajorityVote(n=6), prompt)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question", nargs="?", default=QUESTION)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a Hugging Face id or a folder")
    parser.add_argument("--max-tokens", type=int, help="the most in one sample (default: enough to finish)")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()

    sampling = Sampling() if args.max_tokens is None else Sampling(max_tokens=args.max_tokens)
    with Scaffold(connect(args.model)) as scaffold:
        result = scaffold.run_sync(agree_or_vote, args.question, sampling=sampling, seed=args.seed)

    print("Votes:", [candidate.answer for candidate in result.candidates])
    print(f"Answer: {result.answer}, from {result.usage.samples} samples")


if __name__ == "__main__":
    main()
