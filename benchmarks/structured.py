"""What grammars and sampling settings cost, as ratios to the same job without them, and validity in a mixed batch.

With `--tokenizer FOLDER` the model has random weights, and nothing is downloaded.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import string
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from scaffolding import Candidate, Context, Prompt, Sampling, Scaffold, ToolSpec
from scaffolding.apps.bench.job import time_job
from scaffolding.apps.bench.shapes import SHAPES
from scaffolding.apps.bench.workloads import WORKLOADS, Workload
from scaffolding.workers import TorchWorker

QUESTION = "Describe a made-up traveller in JSON."
PHONE = r"\+[0-9]{2} [0-9]{3,6}"
SETTINGS = {
    "top_k, presence_penalty": {"top_k": 20, "presence_penalty": 1.5},
    "top_k": {"top_k": 20},
    "logprobs": {"logprobs": True},
    "confidence": {"confidence": True},
}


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


class Essay(Strict):
    """Nearly all of it is free text, while most of a `Journey` is keys and punctuation."""

    paragraphs: Annotated[list[str], Field(min_length=200)]


async def generate(scaffold: Scaffold, jobs: list[tuple[Prompt, dict]], seed: int) -> tuple[Candidate, ...]:
    async def together(ctx: Context, _: object) -> Candidate:
        candidates = await asyncio.gather(*(ctx.generate(prompt, **options) for prompt, options in jobs))
        return candidates[0].among(candidates)

    sampling = Sampling(temperature=1.2, top_p=1, top_k=0, max_tokens=512)
    return (await scaffold.run(together, QUESTION, sampling=sampling, seed=seed, kind="text")).candidates


async def batch(scaffold: Scaffold, size: int, tokens: int, **options: object) -> None:
    jobs = [(Prompt(QUESTION), {"max_tokens": tokens, **options})] * size
    if any(candidate.tokens != tokens for candidate in await generate(scaffold, jobs, random.randrange(2**32))):
        raise SystemExit("A sample ended early, so the batches are not alike: lower --tokens.")


async def vote(scaffold: Scaffold, workload: Workload, tokens: int | None = None, **settings: object) -> None:
    questions = workload.questions(random.Random())
    questions = [each._replace(new_tokens=tokens, lengths=()) for each in questions] if tokens else questions
    await time_job(scaffold, replace(workload, sampling=settings), questions)


async def compare(
    name: str, job: Callable[..., Awaitable[None]], plain: dict, variants: dict[str, dict], args: argparse.Namespace
) -> None:
    """Each round times the plain job and then every variant, so that all meet the same conditions."""
    clock, jobs = time.process_time if args.cpu_time else time.perf_counter, {"plain": plain} | variants
    seconds: dict[str, list[float]] = {variant: [] for variant in jobs}
    for options in jobs.values():  # this compiles the kernels and the grammars
        await job(tokens=4, **options)
    for _ in range(args.rounds):
        for variant, options in jobs.items():
            began = clock()
            await job(**options)
            seconds[variant].append(clock() - began)
    print(f"{name}, plain: {statistics.median(seconds['plain']):.3f} s")
    for variant in variants:
        ratios = sorted(ours / theirs for ours, theirs in zip(seconds[variant], seconds["plain"], strict=True))
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"{name}, {variant}: {statistics.median(ratios):.2f} times ({spread})", flush=True)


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


def fill_vocabulary(tokenizer: PreTrainedTokenizerFast, size: int, path: str) -> None:
    """Write a BPE tokenizer with made-up words up to `size` tokens, since a mask costs nothing for an unused id."""
    spec, rng = json.loads(tokenizer.backend_tokenizer.to_str()), random.Random(0)
    vocab = spec["model"]["vocab"] = tokenizer.get_vocab()
    words = sorted(token for token in vocab if re.fullmatch("[Ġ▁]?[A-Za-z]{2,}", token))
    while len(vocab) < size:
        vocab.setdefault(rng.choice(words)[:-1] + "".join(rng.choices(string.ascii_lowercase, k=2)), len(vocab))
    Tokenizer.from_str(json.dumps(spec)).save(path)


def save_random(folder: str, shape: str, tokenizer_folder: str, *, fill: bool) -> None:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    fields = {"model_type": "llama"} | SHAPES[shape] | {"vocab_size": max(SHAPES[shape]["vocab_size"], len(tokenizer))}
    config = AutoConfig.for_model(**fields, max_position_embeddings=8192, eos_token_id=tokenizer.eos_token_id)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if fill:
        fill_vocabulary(tokenizer, config.vocab_size, f"{folder}/tokenizer.json")


async def main(model: str, arguments: argparse.Namespace) -> None:
    worker = TorchWorker(model, speculation="off")  # drafts would change the cost of a step
    async with Scaffold(worker) as scaffold:
        runner = worker.engine.runner
        print(f"{type(runner).__name__} on {runner.device}, {runner.dtype}, {torch.get_num_threads()} threads")
        sound = await all_valid(scaffold, 32 if runner.asynchronous else 4)
        schemas = {schema.__name__: {"json_schema": schema} for schema in (Journey, Essay)}
        for size in arguments.batch or ([1, 32, 256] if runner.asynchronous else [1, 16, 64]):
            job = partial(batch, scaffold, size, tokens=arguments.tokens)
            await compare(f"batch of {size}", job, {"ignore_eos": True}, schemas, arguments)
        for name in arguments.workload:
            await compare(name, partial(vote, scaffold, WORKLOADS[name]), {}, SETTINGS, arguments)
    if not sound:
        raise SystemExit("Some samples broke their grammar.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokenizer", metavar="FOLDER", help="use random weights, with this tokenizer")
    parser.add_argument("--no-fill", action="store_true", help="add no made-up words to that tokenizer")
    parser.add_argument("--shape", choices=SHAPES, default="1.5B" if torch.cuda.is_available() else "135M")
    parser.add_argument("--batch", type=int, nargs="+", help="the sizes at which to time the schemas")
    parser.add_argument("--tokens", type=int, default=128, help="of each sample in those batches")
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=[], help="time the settings on these")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy with other work")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.tokenizer:
            save_random(folder, arguments.shape, arguments.tokenizer, fill=not arguments.no_fill)
        asyncio.run(main(folder if arguments.tokenizer else arguments.model, arguments))
