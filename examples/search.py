"""Steer a text a few tokens at a time with a reward model: by default, towards a happy review."""

import argparse
import asyncio

from scaffolding import Prompt, Sampling, Scaffold
from scaffolding.controllers import BeamSearch
from scaffolding.workers import connect

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


async def search(args: argparse.Namespace) -> None:
    beam = BeamSearch(n=args.n, step=None, step_tokens=args.step_tokens)
    prompt = Prompt(text=args.opening)  # raw text to continue, with no chat template
    sampling = Sampling(max_tokens=args.max_tokens)
    async with Scaffold(connect(args.model), reward=connect(args.reward)) as scaffold:
        result = await scaffold.run(beam, prompt, sampling=sampling, seed=args.seed, kind="text")

    usage = result.usage
    print(args.opening + result.text)
    print(f"Reward: {result.score:.4f} after {usage.samples} steps")
    print(f"Reused {usage.cached_tokens} of {usage.prompt_tokens} prompt tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("opening", nargs="?", default="I saw the film last night, and it was")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a Hugging Face id or a folder")
    parser.add_argument("--reward", default=SENTIMENT, help="a sequence classifier")
    parser.add_argument("-n", type=int, default=8, help="steps sampled in each round")
    parser.add_argument("--step-tokens", type=int, default=8, help="the length of a step")
    parser.add_argument("--max-tokens", type=int, default=40, help="the length of a whole path")
    parser.add_argument("--seed", type=int, default=1)
    asyncio.run(search(parser.parse_args()))


if __name__ == "__main__":
    main()
