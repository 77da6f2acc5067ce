"""A Llama checkpoint with a byte-level BPE tokenizer, rewritten as the GGUF file that llama-server loads."""

import json

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

SIZES = {
    "llama.block_count": "num_hidden_layers",
    "llama.context_length": "max_position_embeddings",
    "llama.embedding_length": "hidden_size",
    "llama.feed_forward_length": "intermediate_size",
    "llama.attention.head_count": "num_attention_heads",
    "llama.attention.head_count_kv": "num_key_value_heads",
    "llama.rope.dimension_count": "head_dim",
}


def convert(checkpoint, path, *, adds_bos=False):
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    writer = gguf.GGUFWriter(path, arch="llama")
    for key, field in SIZES.items():
        writer.add_uint32(key, getattr(model.config, field))
    writer.add_float32("llama.rope.freq_base", model.config.rope_parameters["rope_theta"])
    writer.add_float32("llama.attention.layer_norm_rms_epsilon", model.config.rms_norm_eps)
    _add_tokenizer(writer, AutoTokenizer.from_pretrained(checkpoint), model.config.vocab_size, adds_bos)
    for name, tensor in _tensors(model):
        # float32, since a build without F16C converts halves in software and is several times slower with them.
        writer.add_tensor(f"{name}.weight", tensor.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer, tokenizer, size, adds_bos):
    kinds = gguf.TokenType
    added = {
        at: kinds.CONTROL if each.special else kinds.USER_DEFINED for at, each in tokenizer.added_tokens_decoder.items()
    }
    unused = [f"<unused{index}>" for index in range(len(tokenizer), size)]
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"] or [
        ["\u0100", "\u0100"]
    ]  # It needs one.
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(len(tokenizer)))) + unused)
    writer.add_token_types([added.get(index, kinds.NORMAL) for index in range(size)])
    writer.add_token_merges(list(map(" ".join, merges)))
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(adds_bos)
    writer.add_chat_template(tokenizer.chat_template)


def _tensors(model):
    decoder, width = model.model, model.config.head_dim
    yield "token_embd", decoder.embed_tokens.weight
    if not model.config.tie_word_embeddings:
        yield "output", model.lm_head.weight
    yield "output_norm", decoder.norm.weight
    for number, layer in enumerate(decoder.layers):
        attention, mlp = layer.self_attn, layer.mlp
        parts = {
            "attn_norm": layer.input_layernorm.weight,
            "attn_q": _pairs_adjacent(attention.q_proj.weight, width),
            "attn_k": _pairs_adjacent(attention.k_proj.weight, width),
            "attn_v": attention.v_proj.weight,
            "attn_output": attention.o_proj.weight,
            "ffn_norm": layer.post_attention_layernorm.weight,
            "ffn_gate": mlp.gate_proj.weight,
            "ffn_up": mlp.up_proj.weight,
            "ffn_down": mlp.down_proj.weight,
        }
        yield from ((f"blk.{number}.{name}", weight) for name, weight in parts.items())


def _pairs_adjacent(weight, width):
    """Within a head, transformers rotates row i with row i + width/2, and llama.cpp row 2i with row 2i + 1."""
    rows = [
        head + i + half for head in range(0, len(weight), width) for i in range(width // 2) for half in (0, width // 2)
    ]
    return weight[rows]
