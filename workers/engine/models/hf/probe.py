"""A small test step of shuffled sequences, and naive attention without a cache, for checking transformers models."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from scaffolding.errors import ConfigError
from scaffolding.workers.common import hub
from scaffolding.workers.engine.models.config import AttentionSpec, ModelConfig, Unsupported

LENGTH = 13  # tokens in the sequence whose logits are compared
_OTHER_TOKENS = 6  # makes a step of 19 tokens, a number that no other dimension of a model is likely to have


@contextmanager
def trial_run() -> Iterator[None]:
    """Wrap the first runs of a family's code, and turn any unexpected exception into `Unsupported`."""
    try:
        # In inference mode, dispatch modes would see composite operators instead of the primitives that they look for.
        with hub.load_lock, hub.quiet(), torch.inference_mode(False), torch.no_grad():
            yield
    except (ConfigError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise Unsupported(f"its code fails in a trial run ({hub.first_line(error)})") from error


def attention(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, distances: Tensor) -> Tensor:
    """Naive attention over [T, heads, size].

    `distances` is [T, T]: a query's position minus a key's, and negative where the key is not visible.
    """
    keys, values = (each.float().repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.float(), keys) * spec.scale
    if spec.softcap:
        scores = (scores / spec.softcap).tanh() * spec.softcap
    unseen = distances < 0 if spec.window is None else (distances < 0) | (distances >= spec.window)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(unseen, -torch.inf).softmax(2), values).to(value.dtype)


def probe_tokens(vocab: int) -> Tensor:
    """Token ids [1, LENGTH]. They avoid both ends of the vocabulary, where the special and untrained tokens are."""
    return (vocab // 16 + torch.arange(LENGTH) * 7919 % max(vocab // 4, 1))[None]


def reference_logits(model: Any, tokens: Tensor) -> Tensor:
    """The unpatched model's logits [LENGTH, V].

    They are computed with a cache, since a few families differ without one.
    """
    logits: Tensor = model(input_ids=tokens, use_cache=True).logits[0]
    return logits


class ProbeBatch:
    """The probe's sequence, shuffled among single tokens of other sequences whose positions reach `last`.

    It also serves as the `Ops` of its own step.
    """

    def __init__(self, config: ModelConfig, device: torch.device, last: int) -> None:
        self._config = config
        own = probe_tokens(config.vocab_size)[0]
        order = torch.arange(LENGTH + _OTHER_TOKENS) * 7 % (LENGTH + _OTHER_TOKENS)
        tokens = torch.cat([own, own[:_OTHER_TOKENS] + 1])[order]
        positions = torch.cat([torch.arange(LENGTH), torch.linspace(0, last, _OTHER_TOKENS).long().clamp(max=last)])[
            order
        ]
        owners = order.clamp(min=LENGTH - 1)
        self._distances = torch.where(owners[:, None] == owners, positions[:, None] - positions, -1).to(device)
        self.tokens, self.positions = tokens.to(device, torch.int32), positions.to(device, torch.int32)
        self.rows = order.argsort()[:LENGTH].to(device)  # the rows of the probe's sequence, in order
        self.inputs: list[Tensor] = []  # the `qkv` that each layer passed to `attend`

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        config = self._config
        self.inputs.append(qkv)
        query, key, value = qkv.view(len(qkv), -1, config.head_dim).split(
            [config.num_heads, *[config.num_kv_heads] * 2], 1
        )
        return attention(query, key, value, config.attention_specs[layer], self._distances).flatten(1)
