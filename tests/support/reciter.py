"""Small Llama checkpoints that recite a fixed text, whatever they are asked.

The weights are set by hand. Each attention head copies the token at one distance behind, and each unit of the MLP fires
on one run of such tokens and names the next. So the model continues from any prefix of its text, and starts from the
top after anything else. A token is one byte or one tag, so a prefix has only one tokenization.
"""

import json
import math
import re
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import GenerationConfig, LlamaConfig, PreTrainedTokenizerFast

from scaffolding.reasoning.formats import FORMATS

from tests.support.templates import PLAIN

# What real tokenizers mark as special: <|end|>, <|turn>, <turn|>, [INST], and DeepSeek's with full-width bars.
_CONTROL_TOKEN = re.compile(r"""<\|[\w"]+\|?>|<\w+\|>|<｜[^\s<>]+｜>|\[/?[A-Z_]{4,}\]""")
_BITS = 9  # of a token's id, each stored as 1 or -1
_HEAD = 32
_THETA = 100.0
# Two channels hold this constant. It dwarfs the others, so that every RMSNorm divides by the same number.
_CONSTANT = 256.0
_SHARPNESS = 32.0  # about the gap between the right choice and the next, in attention, in the MLP and in the logits


def byte_tokenizer(template=PLAIN, *, text="", special=(), added=(), eos="</s>"):
    """One token for each byte, and for each tag in `special` and `added`.

    Control tokens such as <|end|> and [INST] that `template` or `text` holds are special, unless they are in `added`.
    """
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    controls = dict.fromkeys(["<s>", "</s>", eos, *special, *_CONTROL_TOKEN.findall(f"{template} {text}")])
    backend.add_special_tokens([tag for tag in controls if tag not in added])
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in added])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token=eos, chat_template=template)


def save_reciter(folder, *texts, template=PLAIN, after=None, context=4096, generation=None, **tokens):
    """Save a model that writes one of `texts` and then ends its turn. Returns `folder`.

    - Where several texts part ways, each way is equally likely. They may cross where they share 16 tokens.
    - `after` maps the end of a prompt, of 16 tokens at most, to the text that follows it instead.
    - When a thought is closed for it, the model goes on from where its text closes that thought.
    - `generation` goes into generation_config.json, and `tokens` to `byte_tokenizer`.
    """
    after = after or {}
    tokenizer = byte_tokenizer(template, text=" ".join([*texts, *after, *after.values()]), **tokens)
    assert len(tokenizer) <= 2**_BITS, "too many tags"

    def encode(text):
        return tuple(tokenizer.encode(text, add_special_tokens=False))

    scripts = [("", text) for text in texts] + list(after.items())
    scripts += [(f.ending, text.partition(f.ending)[2]) for text in texts for f in FORMATS if f.ending in text]
    scripts = [(encode(cue), (*encode(text), tokenizer.eos_token_id)) for cue, text in scripts]
    window = next((n for n in (16, 32, 64) if all(_is_unambiguous(script, n) for script in scripts)), None)
    assert window, "a text repeats 64 tokens, so the model could not tell where it is"

    weights = _weights(_next_tokens(scripts, window), window)
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=2**_BITS,
        hidden_size=window * _HEAD,
        intermediate_size=len(weights["model.layers.0.mlp.up_proj.weight"]),
        num_hidden_layers=1,
        num_attention_heads=window,
        num_key_value_heads=1,
        head_dim=_HEAD,
        max_position_embeddings=context,
        rope_parameters={"rope_type": "default", "rope_theta": _THETA},
        tie_word_embeddings=False,
        dtype="float32",
        **ids,
    ).save_pretrained(folder)
    save_file(weights, Path(folder) / "model.safetensors", {"format": "pt"})
    tokenizer.save_pretrained(folder)
    settings = GenerationConfig(**ids).to_diff_dict() | (generation or {})
    (Path(folder) / "generation_config.json").write_text(json.dumps(settings))
    return folder


def _next_tokens(scripts, window):
    """Map each run of up to `window` tokens to the tokens that may follow it. The empty run starts the turn."""
    following = defaultdict(set)
    for cue, text in scripts:
        for at, token in enumerate(text):
            following[(*cue, *text[:at])[-window:]].add(token)
    return dict(following)


def _is_unambiguous(script, window):
    return all(len(tokens) == 1 for tokens in _next_tokens([script], window).values())


def _weights(following, window):
    """The channels are: the bits of the last `window` tokens, newest first; the two constants; one for each output."""
    hidden, units = window * _HEAD, -(-len(following) // 64) * 64
    constant = window * _BITS
    channel_of = {token: constant + 2 + at for at, token in enumerate(sorted(set().union(*following.values())))}
    codes = (torch.arange(2**_BITS)[:, None] >> torch.arange(_BITS) & 1) * 2.0 - 1
    embedding, head = torch.zeros(2, 2**_BITS, hidden)
    embedding[:, :_BITS], embedding[:, constant : constant + 2] = codes, _CONSTANT
    head[list(channel_of), list(channel_of.values())] = _SHARPNESS

    # All keys are alike but for RoPE, and each head's query is turned back by that head's distance.
    query, output = torch.zeros(2, hidden, hidden)
    key, value = torch.zeros(2, _HEAD, hidden)
    angles = -torch.arange(window)[:, None] * _THETA ** -(torch.arange(0, _HEAD, 2) / _HEAD)
    query[:, constant] = torch.cat([angles.cos(), angles.sin()], 1).flatten() * _SHARPNESS * _HEAD**0.5 / _CONSTANT
    key[: _HEAD // 2, constant] = 1 / _CONSTANT
    value[:_BITS, :_BITS] = torch.eye(_BITS)
    for distance in range(1, window):
        output[distance * _BITS :, distance * _HEAD :][:_BITS, :_BITS] = torch.eye(_BITS)

    gate, up = torch.zeros(2, units, hidden)
    down = torch.zeros(hidden, units)
    up[:, constant] = 1 / _CONSTANT / _SHARPNESS
    for unit, (run, tokens) in enumerate(following.items()):
        # The sum is 1 if every bit agrees, and at most -1 if not. The threshold is in two parts that bfloat16 can hold.
        gate[unit, : len(run) * _BITS] = codes[list(reversed(run))].flatten()
        gate[unit, constant : constant + 2] = torch.tensor([-(_BITS - 1) * len(run), 1 - len(run)]) / _CONSTANT
        # The unit of every shorter run that matches fires too, so each takes back what the next shorter one said.
        shorter = next((following[run[at:]] for at in range(1, len(run) + 1) if run[at:] in following), ())
        down[[channel_of[token] for token in tokens], unit] += 1
        down[[channel_of[token] for token in shorter], unit] -= 1

    undo_norm = torch.full([hidden], _CONSTANT * math.sqrt(2 / hidden))
    layer = {"input_layernorm": undo_norm, "post_attention_layernorm": undo_norm}
    layer |= {"self_attn.q_proj": query, "self_attn.k_proj": key, "self_attn.v_proj": value, "self_attn.o_proj": output}
    layer |= {"mlp.gate_proj": gate * _SHARPNESS, "mlp.up_proj": up, "mlp.down_proj": down}
    tensors = {"model.embed_tokens": embedding, "model.norm": undo_norm, "lm_head": head}
    tensors |= {f"model.layers.0.{name}": tensor for name, tensor in layer.items()}
    return {f"{name}.weight": tensor.clone() for name, tensor in tensors.items()}
