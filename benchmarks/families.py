"""Every causal language model family of the installed transformers, on the engine, at a tiny random size.

    python benchmarks/families.py [FAMILY...] [--json FILE]

A family must either be refused, or give the greedy tokens and log-probabilities of transformers' eager attention in
float32, with prompts longer than its window, cache hits and a continuation, and the tokens of `generate` too. The exit
status is 1 if one does neither. A family that differs where transformers' own router had a tie gets one more try, with
other weights. Each family's default config is also inspected at its full size, and timed. Nothing is downloaded.
"""

import argparse
import asyncio
import json
import logging
import os
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

os.environ["HF_HUB_OFFLINE"] = "1"  # a few default configs name a backbone on the hub
sys.path.insert(0, str(Path(__file__).parent.parent))

import torch
import transformers
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from scaffolding.workers import TorchWorker
from scaffolding.workers.common import hub
from scaffolding.workers.engine.models.config import Unsupported
from scaffolding.workers.engine.registry import resolve_model_impl

from tests.support.models import VOCAB, assert_follows, complete, random_ids, save_random

LAYERS, MOST_PARAMETERS = 4, 20_000_000
# Each tiny size, and the config fields that are set to it.
SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input",
    256: "max_position_embeddings original_max_position_embeddings",
    96: "hidden_size word_embed_proj_dim embedding_size input_embedding_size output_embedding_size",
    48: "intermediate_size ffn_dim decoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size "
    "shared_intermediate_size intermediate_size_mlp ffn_hidden_size expert_ffn_hidden_size dense_intermediate_size",
    32: "kv_lora_rank q_lora_rank",
    24: "head_dim sliding_window attention_chunk_size",
    16: "qk_nope_head_dim v_head_dim",
    8: "qk_rope_head_dim rotary_dim",
    4: "num_attention_heads decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk zero_expert_num",
    1: "n_shared_experts n_group topk_group first_k_dense_replace eos_token_id pad_token_id",
    0: "bos_token_id",
}
# Overrides for families whose default config lacks a field, or has one that depends on the full sizes.
SPECIAL: dict[str, dict[str, Any]] = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {
        "n_layers": 2,  # with more, transformers' own float32 logits are 7e-3 from those in float64
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 48, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "gemma3n_text": {"num_kv_shared_layers": 2},
}


@dataclass
class Outcome:
    verdict: str
    detail: str = ""
    full_size: str = ""  # the registry's answer for the default config
    inspect_seconds: float = 0.0


class Ties(TorchFunctionMode):
    """Notes when rounding could change a router's choice. It sees only its own thread, and so never the engine."""

    found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.topk, torch.Tensor.topk):
            scores, k = args[0], result.values.shape[-1]
            if k < scores.shape[-1]:
                last_in, first_out = scores.topk(k + 1).values[..., -2:].unbind(-1)
                self.found |= bool((last_in - first_out < 1e-5 * last_in.abs()).any())
        return result


def shrunk(default: Any) -> dict[str, Any]:
    """The fields that make a config tiny, and keep each kind of layer that it has."""
    present = default.to_dict()
    layers = getattr(default, "num_hidden_layers", None)
    sizes = {name: size for size, names in SIZES.items() for name in names.split()}
    sizes |= dict.fromkeys(["num_hidden_layers", "num_layers", "decoder_layers"], LAYERS)
    fields = {default.attribute_map.get(name, name): size for name, size in sizes.items()}
    fields = {name: size for name, size in fields.items() if name in present}
    if "qk_rope_head_dim" in fields:  # latent attention
        fields |= {name: size for name, size in {"head_dim": 8, "num_key_value_heads": 4}.items() if name in fields}
    for name, value in present.items():
        if isinstance(value, list) and len(value) == layers and name != "architectures":
            kinds = [each for index, each in enumerate(value) if each not in value[:index]]
            fields[name] = [fields[name]] * LAYERS if name in fields else (kinds * LAYERS)[:LAYERS]
        elif name in default.sub_configs and value:
            fields[name] = {key: each for key, each in value.items() if key != "per_layer_config"} | shrunk(
                getattr(default, name)
            )
    return fields | ({"is_decoder": True} if "is_decoder" in present else {})


def verdict_of(config: Any) -> str:
    try:
        return "own decoder" if resolve_model_impl(config, config.model_type).native else "transformers' code"
    except Unsupported as error:
        return error.reason


async def follow(folder: str, model: Any) -> bool:
    """Whether a CUDA graph could replay the model."""
    sizes = {"max_batch": 16, "prefill_tokens": 48, "cache_tokens": 4096}
    async with TorchWorker(folder, dtype=torch.float32, **sizes) as worker:
        await assert_follows(worker, model, tokens=6)
        prompt = random_ids(60, 2)
        ours = (await complete(worker, [prompt], max_tokens=6)).candidate.token_ids
        ids = torch.tensor([prompt], device=model.device)
        options = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
        theirs = model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :]
        assert list(ours) == theirs.tolist(), "generate gives other tokens"
        return bool(worker.engine.runner.model.capturable)


def try_small(family: str, folder: str, seed: int) -> Outcome:
    try:
        config = AutoConfig.for_model(family, **shrunk(AutoConfig.for_model(family)) | SPECIAL.get(family, {}))
        with torch.device("meta"):
            if AutoModelForCausalLM.from_config(config).num_parameters() > MOST_PARAMETERS:
                return Outcome("not built", "it has sizes that this script does not know")
        save_random(folder, config, seed=seed)
        model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")  # which may alter weights
        with torch.no_grad():
            model(torch.arange(2, 100)[None])
    except Exception as error:
        return Outcome("not built", hub.first_line(error))
    try:
        native = resolve_model_impl(config, family).native
        capturable = asyncio.run(follow(folder, model.to("cuda" if torch.cuda.is_available() else "cpu")))
    except Unsupported as error:
        return Outcome("refused", error.reason)
    except Exception as error:
        if isinstance(error.__cause__, Unsupported):
            return Outcome("refused", f"{error.__cause__.reason} (found on loading)")
        return Outcome("FAILED", f"{type(error).__name__}: {hub.first_line(error)}")
    return Outcome("matched", "own decoder" if native else "transformers' code" + ("" if capturable else ", no graphs"))


def sweep(family: str) -> Outcome:
    for seed in (0, 1):
        with tempfile.TemporaryDirectory() as folder, Ties() as ties:
            outcome = try_small(family, folder, seed)
        if not (outcome.verdict == "FAILED" and ties.found):
            break
        print(f"{family} differs with seed {seed}, where its router has a tie", file=sys.stderr)
    try:
        default = AutoConfig.for_model(family)
    except Exception:
        outcome.full_size = "it has no default config"
        return outcome
    start = time.perf_counter()
    outcome.full_size = verdict_of(default)
    outcome.inspect_seconds = round(time.perf_counter() - start, 2)
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--json", type=Path, help="also write each family's outcome here")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()

    outcomes: dict[str, Outcome] = {}
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for family in arguments.families:
        outcome = outcomes[family] = sweep(family)
        print(family, *asdict(outcome).values(), sep=" | ", file=sys.stderr, flush=True)
        detail = f"at full size: {outcome.full_size}" if outcome.verdict == "not built" else outcome.detail
        groups[outcome.verdict, detail].append(family)
    print(f"transformers {transformers.__version__}: {len(outcomes)} families")
    for (verdict, detail), families in sorted(groups.items()):
        print(f"\n{verdict}, {detail} ({len(families)}): {', '.join(families)}")
    if arguments.json:
        arguments.json.write_text(json.dumps({family: asdict(each) for family, each in outcomes.items()}, indent=1))
    return any(outcome.verdict == "FAILED" for outcome in outcomes.values())


if __name__ == "__main__":
    sys.exit(main())
