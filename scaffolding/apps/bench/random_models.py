"""Writes random checkpoints, which the engine and transformers then load like any other."""

import gc
import shutil
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.utils import logging

from scaffolding.apps.bench.shapes import SHAPES
from scaffolding.apps.bench.workloads import word
from scaffolding.errors import ConfigError

_SPECIAL = ["<|im_start|>", "<|im_end|>", "<extra_0>"]
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_PARAGRAPH = 64  # one token in this many ends with a blank line, so that a reward model finds steps


def random_checkpoint(
    root: Path, shape: str, layers: int | None, device: torch.device, *, reward: bool = False
) -> Path:
    """A generator, or a process reward model in Qwen's convention. One that is already under `root` is kept."""
    folder = root / f"random-{shape}{f'-{layers}-layers' if layers else ''}{'-reward' * reward}"
    if folder.exists():
        return folder
    fields = {"model_type": "llama", **SHAPES[shape], **({"num_hidden_layers": layers} if layers else {})}
    config = AutoConfig.for_model(**fields, max_position_embeddings=8192, bos_token_id=0, eos_token_id=1)
    torch.manual_seed(int(reward))
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        if "num_experts" in fields:  # or all tokens' states soon look alike, and few experts' weights are ever read
            torch.nn.init.normal_(model.get_input_embeddings().weight, std=8)
        if reward:
            width = config.hidden_size
            model.score = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.ReLU(), torch.nn.Linear(width, 2))
    unfinished = folder.with_name(f"{folder.name}.partial")
    logging.disable_progress_bar()
    try:
        model.save_pretrained(unfinished, max_shard_size="4GB", save_original_format=False)  # experts stay stacked
        if reward:
            config.architectures = ["Qwen2ForProcessRewardModel"]
            config.save_pretrained(unfinished)
        _tokenizer(config.vocab_size).save_pretrained(unfinished)
        unfinished.rename(folder)
    except Exception as error:  # a full disk comes as safetensors' own error
        shutil.rmtree(unfinished, ignore_errors=True)
        raise ConfigError(f"Cannot write a checkpoint under {root} ({error}): pass another --weights-dir.") from error
    del model
    gc.collect()  # the engine is about to need its memory
    return folder


def _tokenizer(size: int) -> PreTrainedTokenizerFast:
    """Each token is a word, so text that the generator writes has as many tokens for the reward model."""
    spelled = (word(token).replace(" ", "Ġ") + "ĊĊ" * (token % _PARAGRAPH == 0) for token in range(4, size))
    tokens = [*_SPECIAL, "?", *spelled]
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_SPECIAL[1], chat_template=_TEMPLATE)
