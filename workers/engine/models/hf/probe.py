"""A short step that is packed as awkwardly as any, with attention by its definition and no cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from scaffolding.errors import ConfigError
from scaffolding.workers.common import hub
from scaffolding.workers.engine.models.config import AttentionSpec, ModelConfig, Unsupported

LENGTH = 13  # of the sequence whose logits are compared
_STRANGERS = 6  # so that a step has 19 tokens, which is unlike any other size in a model


@contextmanager
def trial() -> Iterator[None]:
    """Around the first runs of a family's code, which may raise anything at what it does not expect."""
    try:
        # Inference mode would show dispatch modes large operators, and not the parts that they look for.
        with hub.loading, hub.quiet(), torch.inference_mode(False), torch.no_grad():
            yield
    except (ConfigError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise Unsupported(f"its code fails in a trial run ({hub.first_line(error)})") from error


def attention(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, distances: Tensor) -> Tensor:
    """Over [T, heads, size]. `distances` is [T, T], from a query back to a key, and negative where it is unseen."""
    keys, values = (each.float().repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.float(), keys) * spec.scale
    if spec.cap:
        scores = (scores / spec.cap).tanh() * spec.cap
    unseen = distances < 0 if spec.window is None else (distances < 0) | (distances >= spec.window)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(unseen, -torch.inf).softmax(2), values).to(value.dtype)


def sequence(vocab: int) -> Tensor:
    """[1, LENGTH]. The ends of a vocabulary hold the special and the untrained tokens."""
    return (vocab // 16 + torch.arange(LENGTH) * 7919 % max(vocab // 4, 1))[None]


def own_logits(model: Any, tokens: Tensor) -> Tensor:
    """[LENGTH, V], as a user of transformers gets them. With a cache, since a few families differ without one."""
    logits: Tensor = model(input_ids=tokens, use_cache=True).logits[0]
    return logits


class Probe:
    """The sequence, shuffled among tokens of others that reach to position `last`. It is the `Ops` of its own step."""

    def __init__(self, config: ModelConfig, device: torch.device, last: int) -> None:
        self._config = config
        own = sequence(config.vocab_size)[0]
        order = torch.arange(LENGTH + _STRANGERS) * 7 % (LENGTH + _STRANGERS)
        tokens = torch.cat([own, own[:_STRANGERS] + 1])[order]
        positions = torch.cat([torch.arange(LENGTH), torch.linspace(0, last, _STRANGERS).long().clamp(max=last)])[order]
        owners = order.clamp(min=LENGTH - 1)
        self._distances = torch.where(owners[:, None] == owners, positions[:, None] - positions, -1).to(device)
        self.tokens, self.positions = tokens.to(device, torch.int32), positions.to(device, torch.int32)
        self.rows = order.argsort()[:LENGTH].to(device)  # where the sequence's tokens are
        self.inputs: list[Tensor] = []  # of each layer's attention

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        config = self._config
        self.inputs.append(qkv)
        query, key, value = qkv.view(len(qkv), -1, config.head_dim).split(
            [config.num_heads, *[config.num_kv_heads] * 2], 1
        )
        return attention(query, key, value, config.attention_specs[layer], self._distances).flatten(1)
