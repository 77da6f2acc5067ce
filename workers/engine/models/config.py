"""A model as the numbers that the cache, the attention and the decoder need."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from scaffolding.errors import ConfigError


class Unsupported(ConfigError):
    """The engine cannot compute this model rightly. `reason` is a clause, such as "its weights are quantized"."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class AttentionSpec(NamedTuple):
    """How one layer attends."""

    scale: float  # of a query's product with a key
    window: int | None = None  # a token sees this many positions, its own included
    cap: float | None = None  # a score becomes cap * tanh(score / cap)
    rope: int = 0  # an index into `ModelConfig.ropes`


class Rope(NamedTuple):
    frequencies: torch.Tensor  # [head_dim / 2], in radians a position; zeros rotate nothing
    gain: float = 1.0


@dataclass(frozen=True)
class MoEConfig:
    """Of experts, which take the place of some layers' MLPs."""

    layers: frozenset[int]
    experts: int
    active: int  # for each token
    intermediate: int  # of one expert
    normalized: bool  # the active experts' weights are scaled to add up to 1


@dataclass(frozen=True)
class ModelConfig:
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    context: int
    attention_specs: tuple[AttentionSpec, ...]  # by layer
    ropes: tuple[Rope, ...]
    num_parameters: int

    # The rest is for our own decoder.
    norm_eps: float = 0.0
    tied_head: bool = False
    head_norms: bool = False  # queries and keys are normalized before they are rotated
    biased: frozenset[str] = field(default_factory=frozenset)  # the projections that have a bias
    gelu: bool = False  # the MLP's gate is tanh's approximation of GELU, and not SiLU
    gemma: bool = False  # embeddings are scaled, gains are stored less 1, and each block's output is normalized too
    logit_cap: float | None = None  # as `AttentionSpec.cap`
    moe: MoEConfig | None = None

    @property
    def num_layers(self) -> int:
        return len(self.attention_specs)

    @property
    def group_size(self) -> int:
        """Query heads for each key head."""
        return self.num_heads // self.num_kv_heads

    def kv_bytes(self, dtype: torch.dtype) -> int:
        """For one token."""
        return 2 * self.num_layers * self.num_kv_heads * self.head_dim * dtype.itemsize
