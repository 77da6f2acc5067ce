"""What a grammar costs: the time per token of a constrained batch against a free one, and validity in a mixed batch.

With `--tokenizer FOLDER` the model has random weights, and nothing is downloaded.
"""

import argparse
import asyncio
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Annotated, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from scaffolding import Candidate, Context, Prompt, Sampling, Scaffold, ToolSpec
from scaffolding.apps.bench.shapes import SHAPES
from scaffolding.workers import TorchWorker

QUESTION = "Describe a made-up traveller in JSON."
PHONE = r"\+[0-9]{2} [0-9]{3,6}"


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Stay(Strict):
    city: Literal["Zürich", "São Paulo", "東京"]
    nights: int = Field(ge=1, le=30)
    note: str = Field(max_length=24)


class Traveller(Strict):
    name: str = Field(max_length=16)
    home: Stay
    insured: bool


class Journey(Strict):
    """Too long to end within the timed tokens, so that both batches stay full."""

    stays: Annotated[list[Stay], Field(min_length=40)]


async def generate(scaffold: Scaffold, jobs: list[tuple[Prompt, dict]], seed: int) -> tuple[Candidate, ...]:
    async def together(ctx: Context, _: object) -> Candidate:
        candidates = await asyncio.gather(*(ctx.generate(prompt, **options) for prompt, options in jobs))
        return candidates[0].among(candidates)

    sampling = Sampling(temperature=1.2, top_p=1, top_k=0, max_tokens=512)
    return (await scaffold.run(together, QUESTION, sampling=sampling, seed=seed, kind="text")).candidates


async def compare(scaffold: Scaffold, size: int, tokens: int, rounds: int, clock: Callable[[], float]) -> None:
    async def seconds_per_token(seed: int, **options: object) -> float:
        began = clock()
        candidates = await generate(scaffold, [(Prompt(QUESTION), {"max_tokens": tokens, **options})] * size, seed)
        return (clock() - began) / sum(candidate.tokens for candidate in candidates)

    pairs = [
        (await seconds_per_token(seed, ignore_eos=True), await seconds_per_token(seed, json_schema=Journey))
        for seed in range(rounds + 1)
    ][1:]  # the first pair compiles and prefills
    free, guided = (1000 * size * statistics.median(times) for times in zip(*pairs, strict=True))
    ratios = sorted(constrained / plain for plain, constrained in pairs)
    print(
        f"batch of {size}: {free:.2f} ms a step free, {guided:.2f} constrained, "
        f"ratio {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})",
        flush=True,
    )


def is_traveller(text: str) -> bool:
    try:
        Traveller.model_validate_json(text)
    except ValidationError:
        return False
    return True


async def all_valid(scaffold: Scaffold, each: int) -> bool:
    chat, with_tool = Prompt(QUESTION), Prompt(QUESTION, tools=[ToolSpec("book", "Book a journey.", Traveller)])
    kinds = {
        "schema": (chat, {"json_schema": Traveller}, lambda c: is_traveller(c.text)),
        "schema, shaped": (
            chat,
            {"json_schema": Traveller, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.1, "logprobs": True},
            lambda c: is_traveller(c.text),
        ),
        "regex, greedy": (chat, {"regex": PHONE, "temperature": 0}, lambda c: re.fullmatch(PHONE, c.text)),
        "forced call": (
            with_tool,
            {"tool_choice": "book"},
            lambda c: [call.name for call in c.tool_calls if is_traveller(call.arguments)] == ["book"],
        ),
        "free": (chat, {"max_tokens": 48, "ignore_eos": True}, lambda c: c.tokens == 48 and not is_traveller(c.text)),
    }
    candidates = await generate(scaffold, [kind[:2] for kind in kinds.values()] * each, seed=0)
    sound = True
    for at, (name, (*_, check)) in enumerate(kinds.items()):
        bad = [candidate for candidate in candidates[at :: len(kinds)] if not check(candidate)]
        print(f"mixed batch, {name}: {each - len(bad)} of {each} as asked", *(f"{c!r:.300}" for c in bad[:1]))
        sound = sound and not bad
    return sound


def save_random(folder: str, shape: str, tokenizer_folder: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    fields = {"model_type": "llama"} | SHAPES[shape] | {"vocab_size": max(SHAPES[shape]["vocab_size"], len(tokenizer))}
    config = AutoConfig.for_model(**fields, max_position_embeddings=2048, eos_token_id=tokenizer.eos_token_id)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


async def main(model: str, arguments: argparse.Namespace) -> None:
    worker = TorchWorker(model)
    async with Scaffold(worker) as scaffold:
        runner = worker.engine.runner
        print(f"{type(runner).__name__} on {runner.device}, {runner.dtype}, {torch.get_num_threads()} threads")
        sound = await all_valid(scaffold, 32 if runner.asynchronous else 4)
        clock = time.process_time if arguments.cpu_time else time.perf_counter
        for size in arguments.batch or ([1, 32, 256] if runner.asynchronous else [1, 16, 64]):
            await compare(scaffold, size, arguments.tokens, arguments.rounds, clock)
    if not sound:
        raise SystemExit("Some samples broke their grammar.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokenizer", metavar="FOLDER", help="use random weights, with this tokenizer")
    parser.add_argument("--shape", choices=SHAPES, default="1.5B" if torch.cuda.is_available() else "135M")
    parser.add_argument("--batch", type=int, nargs="+")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy with other work")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.tokenizer:
            save_random(folder, arguments.shape, arguments.tokenizer)
        asyncio.run(main(folder if arguments.tokenizer else arguments.model, arguments))
