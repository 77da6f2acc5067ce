"""Check the GPU path at a real model's shape: agreement with transformers, and whole methods on real questions."""

import argparse
import asyncio
import gzip
import json
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, Qwen2Config

from scaffolding import Prompt, Sampling, Scaffold
from scaffolding.apps.bench.shapes import SHAPES
from scaffolding.controllers import BeamSearch, MajorityVote
from scaffolding.workers import TorchWorker

CONFIG = Qwen2Config(  # Qwen2.5-1.5B
    hidden_size=1536,
    intermediate_size=8960,
    num_hidden_layers=28,
    num_attention_heads=12,
    num_key_value_heads=2,
    vocab_size=151936,
)
HYBRID = AutoConfig.for_model(**SHAPES["9B"] | {"num_hidden_layers": 8})  # a quarter of Qwen3.5-9B's layers


def relative_error(ours: torch.Tensor, exact: torch.Tensor) -> float:
    return float((ours.float() - exact).norm() / exact.norm())


async def logits_agree(scaffold: Scaffold, worker: TorchWorker, model: PreTrainedModel) -> bool:
    """Ours must be as close to transformers in float32 as transformers in bfloat16 is."""
    runner, seen = worker.engine.runner, defaultdict(list)
    sample = runner.sample

    def keep_logits(logits, thresholds, sampling_batch, step, positions):  # The public API gives one logit a token.
        for sequence, row in zip(step.decode_batch.sequences, logits, strict=False):  # They may start in any step.
            seen[sequence].append(row)
        return sample(logits, thresholds, sampling_batch, step, positions)

    runner.sample = keep_logits
    prompt = torch.randint(1000, 40000, (700,)).tolist()
    sampling = Sampling(max_tokens=24, temperature=0.8, top_p=1, top_k=0, ignore_eos=True, logprobs=True)
    result = await scaffold.run(MajorityVote(n=16), Prompt(token_ids=prompt), sampling=sampling, seed=1)
    runner.sample = sample
    by_tokens = {tuple(sequence.tokens[len(prompt) :]): torch.stack(rows) for sequence, rows in seen.items()}
    logits = torch.stack([by_tokens[candidate.token_ids] for candidate in result.candidates])

    ids = torch.tensor([[*prompt, *candidate.token_ids] for candidate in result.candidates], device="cuda")
    with torch.no_grad():
        half = model(ids[:, :-1], logits_to_keep=24).logits
        exact = model.float()(ids[:, :-1], logits_to_keep=24).logits
    model.bfloat16()
    ours, theirs = relative_error(logits, exact), relative_error(half, exact)
    print(f"logits, relative error against float32: ours {ours:.4f}, transformers in bfloat16 {theirs:.4f}")
    logprobs = torch.tensor([candidate.logprobs for candidate in result.candidates], device="cuda")
    expected = exact.log_softmax(2).gather(2, ids[:, -24:, None])[:, :, 0]
    print(f"log-probabilities, largest difference: {(logprobs - expected).abs().max():.4f}")
    return ours <= 1.25 * theirs


async def run_methods(scaffold: Scaffold, questions: list[str]) -> None:
    sampling = Sampling(max_tokens=256, temperature=0.8, top_p=0.95, top_k=0, ignore_eos=True)
    for controller in MajorityVote(n=32), BeamSearch(n=32, step=None, step_tokens=32):
        began = time.perf_counter()
        results = [result async for result in scaffold.map(controller, questions, sampling=sampling, seed=1)]
        if errors := [error for result in results for error in result.errors]:
            raise errors[0]
        totals = {
            name: sum(getattr(result.usage, name) for result in results)
            for name in ("samples", "prompt_tokens", "cached_tokens", "completion_tokens")
        }
        print(f"{type(controller).__name__} on {len(results)} questions: {time.perf_counter() - began:.2f} s, {totals}")


async def main(tokenizer: str, questions: list[str], hybrid: bool) -> None:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(HYBRID if hybrid else CONFIG, dtype=torch.bfloat16).eval()
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # A new model's states forget within a token or two, which would hide their errors.
            weight.data.uniform_(-8, 0)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
        # These limits leave room for the reference.
        worker = TorchWorker(folder, cache_tokens=500_000, max_batch=256 if hybrid else None)
        async with Scaffold(worker) as scaffold:
            runner = worker.engine.runner
            print(
                f"{torch.cuda.get_device_name()}: {type(runner).__name__} with CUDA graphs: {runner.uses_cuda_graphs}"
            )
            agree = await logits_agree(scaffold, worker, model)
            await run_methods(scaffold, questions)
    if not agree:
        raise SystemExit("The logits are further from float32 than bfloat16 explains.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="GSM8K as gzipped JSON Lines")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--hybrid", action="store_true", help="check Qwen3.5's layers instead of Qwen2.5's")
    arguments = parser.parse_args()
    rows = gzip.decompress(arguments.questions.read_bytes()).splitlines()[:16]
    asyncio.run(main(arguments.tokenizer, [json.loads(row)["question"] for row in rows], arguments.hybrid))
