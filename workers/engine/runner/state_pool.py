"""`StatePool`: the recurrent states of the Gated DeltaNet layers on the device. The scheduler assigns its slots."""

from typing import NamedTuple

import torch
from torch import Tensor

from scaffolding.workers.engine.models.config import GatedDeltaConfig


class StatePool(NamedTuple):
    """One layer's states, with N value heads, keys of size K and values of size V.

    A slot's pending update takes its matrix S to `decay * S + outer(key, delta)`. The convolution's inputs are a ring,
    in which position p has the row p % W. A token reads the other W - 1 rows, so decoding it again is harmless.
    """

    matrices: Tensor  # [slots, N, K, V] float32, as are the next three
    keys: Tensor  # [slots, N, K]
    deltas: Tensor  # [slots, N, V]
    decays: Tensor  # [slots, N]
    ring: Tensor  # [slots, W, channels] in the model's dtype


def empty_pool(config: GatedDeltaConfig, slots: int, device: torch.device, dtype: torch.dtype) -> StatePool:
    """The pool is not zeroed, so on a CPU only the slots that are used take memory."""

    def floats(*shape: int) -> Tensor:
        return torch.empty((slots, config.value_heads, *shape), dtype=torch.float32, device=device)

    key, value = config.key_dim, config.value_dim
    ring = torch.empty((slots, config.conv_width, config.channels), dtype=dtype, device=device)
    return StatePool(floats(key, value), floats(key), floats(value), floats(), ring)
