"""A worker of your own: an adder that often slips, to show what voting does for it. It needs no model."""

import argparse
import asyncio
import random
import re

from scaffolding import Capabilities, Delta, Emit, GenerateTask, PromptError, Scaffold, Worker
from scaffolding.controllers import MajorityVote, Sample


class SloppyAdder(Worker):
    """Adds the numbers in a question, and is right with probability `accuracy`. Its whole reply is one token."""

    # It declares no sampling options, so a run that sets a temperature is refused rather than quietly served without.
    capabilities = Capabilities(generate=True)

    def __init__(self, accuracy: float) -> None:
        self._accuracy = accuracy

    async def generate(self, task: GenerateTask, emit: Emit) -> Delta:
        numbers = [int(digits) for digits in re.findall(r"\d+", task.prompt.question)]
        if not numbers:
            raise PromptError("The question has no numbers to add.")
        chance = random.Random(task.seed)  # all randomness comes from the task, so a run's seed repeats it
        slip = 0 if chance.random() < self._accuracy else chance.choice([-10, -2, -1, 1, 2, 10])
        return Delta(text=str(sum(numbers) + slip), completion_tokens=1)


async def compare(args: argparse.Namespace) -> None:
    sums = {f"What is {a} + {b}?": str(a + b) for a in range(10, 20) for b in range(20, 30)}
    methods = {"One sample": Sample(), f"Vote of {args.n}": MajorityVote(n=args.n)}
    async with Scaffold(SloppyAdder(args.accuracy)) as scaffold:
        for name, method in methods.items():
            answers = [result.answer async for result in scaffold.map(method, list(sums), seed=args.seed)]
            right = sum(answer == truth for answer, truth in zip(answers, sums.values(), strict=True))
            print(f"{name}: {right} of {len(sums)} right")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accuracy", type=float, default=0.5, help="the chance that one sample is right")
    parser.add_argument("-n", type=int, default=9, help="samples in a vote")
    parser.add_argument("--seed", type=int, default=1)
    asyncio.run(compare(parser.parse_args()))


if __name__ == "__main__":
    main()
