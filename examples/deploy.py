"""Deploy a model, a vote and a controller of your own behind the OpenAI API. `query.py` asks them."""

import argparse
import os
import sys

from scaffolding import Candidate, Context, Prompt
from scaffolding.controllers import MajorityVote


async def thrifty(ctx: Context, prompt: Prompt | Candidate) -> Candidate:
    """Two samples if they agree, and a vote if they do not."""
    pair = await ctx.run(MajorityVote(n=2), prompt)
    agreed = any(len(group) == 2 for group in await ctx.group(pair.candidates))
    return pair if agreed else await ctx.run(MajorityVote(n=6), prompt)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to `scaffolding serve`.")
    parser.add_argument("--worker", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a model id, folder or URL")
    parser.add_argument("--port", default="8000")
    args, others = parser.parse_known_args()

    serve = [sys.executable, "-m", "scaffolding", "serve", "--worker", args.worker, "--port", args.port]
    models = ["--name", "plain", "--controller", "careful=vote(n=8)", "--controller", f"thrifty={__file__}:thrifty"]
    os.execv(sys.executable, [*serve, *models, *others])  # in place of this process, so that SIGTERM reaches it


if __name__ == "__main__":
    main()
