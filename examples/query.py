"""Query a deployment, such as that of `deploy.py`: with the search on the server, and with the search here.

It needs the `openai` package. If the server has a key, put it in SCAFFOLDING_API_KEY.
"""

import argparse
import os

from openai import OpenAI

from scaffolding import Sampling, Scaffold
from scaffolding.controllers import MajorityVote
from scaffolding.workers import connect

QUESTION = "Lily has 14 stickers. Max has twice as many. How many stickers does Max have?"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default=QUESTION)
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--model", default="careful", help="a name that the server lists, or a spec: vote(n=16)")
    parser.add_argument("-n", type=int, default=8, help="samples in the vote that runs here")
    parser.add_argument("--max-tokens", type=int, default=160, help="the most in one sample")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()

    # Any OpenAI client: the model's name picks the controller.
    with OpenAI(base_url=args.url, api_key=os.environ.get("SCAFFOLDING_API_KEY") or "none") as client:
        messages = [{"role": "user", "content": args.question}]
        reply = client.chat.completions.create(
            model=args.model, messages=messages, max_tokens=args.max_tokens, seed=args.seed
        )
    choice = reply.choices[0].to_dict()
    print("Text:", repr(reply.choices[0].message.content))
    if tally := choice.get("tally"):  # the plain model has none
        print("Votes on the server:", {vote["answer"]: vote["count"] for vote in tally["votes"]})

    # The deployment as a worker: any controller runs here, and the server only generates.
    vote, sampling = MajorityVote(n=args.n), Sampling(max_tokens=args.max_tokens)
    with Scaffold(connect(args.url)) as scaffold:
        result = scaffold.run_sync(vote, args.question, sampling=sampling, seed=args.seed)
    print("Votes here:", [candidate.answer for candidate in result.candidates])
    print(f"Reused {result.usage.cached_tokens} of {result.usage.prompt_tokens} prompt tokens")


if __name__ == "__main__":
    main()
