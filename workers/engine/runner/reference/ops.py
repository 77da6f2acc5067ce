"""The decoder's operations in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from scaffolding.workers.engine.models.config import Architecture
from scaffolding.workers.engine.models.interface import Experts, Ops
from scaffolding.workers.engine.runner.kv_cache import Memory
from scaffolding.workers.engine.runner.reference.attention import Attention
from scaffolding.workers.engine.runner.sampling_batch import Upload
from scaffolding.workers.engine.scheduler.batch import Step


class PortableOps(Ops):
    """For one step."""

    def __init__(
        self, step: Step, shape: Architecture, memory: Memory, positions: Tensor, slots: Tensor, upload: Upload
    ) -> None:
        self.positions = positions
        self._shape, self._memory = shape, memory
        self._slots = slots.long()
        halves = [(cos[positions, None], sin[positions, None]) for cos, sin in memory.rotations]
        self._rotations = [(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)) for cos, sin in halves]  # [T, 1, D]
        self._attention = {
            pattern: Attention(step, shape, pattern, memory.table, memory.keys.dtype, upload)
            for pattern in set(shape.patterns)
        }

    def add_norm(self, residual: Tensor, update: Tensor | None, gain: Tensor) -> Tensor:
        if update is not None:
            residual += update
        return self._norm(residual, gain)

    def attend(self, layer: int, qkv: Tensor, q_gain: Tensor | None = None, k_gain: Tensor | None = None) -> Tensor:
        heads, kv_heads, size = self._shape.heads, self._shape.kv_heads, self._shape.head_dim
        pattern = self._shape.patterns[layer]
        qk, v = qkv.view(len(qkv), -1, size).split([heads + kv_heads, kv_heads], 1)
        if q_gain is not None and k_gain is not None:
            qk = torch.cat([self._norm(qk[:, :heads], q_gain), self._norm(qk[:, heads:], k_gain)], 1)
        cos, sin = self._rotations[pattern.rope]
        qk = torch.addcmul(qk * cos, qk.roll(size // 2, -1), sin).to(qkv.dtype)
        keys, values = self._memory.keys[layer], self._memory.values[layer]
        keys.index_copy_(0, self._slots, qk[:, heads:])
        values.index_copy_(0, self._slots, v)
        return self._attention[pattern](qk[:, :heads], keys, values).flatten(1)

    def gated(self, gate_up: Tensor) -> Tensor:
        return _gated(self._shape, gate_up)

    def mix(self, experts: Experts, x: Tensor) -> Tensor:
        return mix(self._shape, experts, x)

    def _norm(self, x: Tensor, gain: Tensor) -> Tensor:
        return F.rms_norm(x.float(), gain.shape, gain, self._shape.norm_eps).to(x.dtype)


def mix(shape: Architecture, experts: Experts, x: Tensor) -> Tensor:
    """Each expert that was chosen multiplies its own tokens. The host reads the choices, so this is not for a GPU."""
    assert shape.mixture is not None
    active = shape.mixture.active
    weights, chosen = experts.router(x).softmax(1, dtype=torch.float32).topk(active)
    if shape.mixture.normalized:
        weights /= weights.sum(1, keepdim=True)
    order = chosen.view(-1).argsort()
    groups = x[order // active].split(chosen.view(-1).bincount().tolist())
    outputs = [
        F.linear(_gated(shape, F.linear(tokens, experts.gate_up[expert])), experts.down[expert])
        for expert, tokens in enumerate(groups)
        if len(tokens)
    ]
    by_token = torch.cat(outputs)[order.argsort()].view(len(x), active, -1)
    return (by_token * weights[:, :, None]).sum(1).to(x.dtype)


def _gated(shape: Architecture, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, 1)
    return (F.gelu(gate, approximate="tanh") if shape.gelu else F.silu(gate)).mul_(up)
