"""The decoder's operations in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from scaffolding.workers.engine.models.config import ModelConfig
from scaffolding.workers.engine.models.interface import Experts, Ops
from scaffolding.workers.engine.runner.kv_cache import KVCache
from scaffolding.workers.engine.runner.reference.attention import Attention
from scaffolding.workers.engine.runner.sampling_batch import Upload
from scaffolding.workers.engine.scheduler.batch import ForwardBatch


class ReferenceOps(Ops):
    """For one step."""

    def __init__(
        self,
        step: ForwardBatch,
        config: ModelConfig,
        kv_cache: KVCache,
        positions: Tensor,
        slots: Tensor,
        upload: Upload,
    ) -> None:
        self.positions = positions
        self._config, self._kv_cache = config, kv_cache
        self._slots = slots.long()
        halves = [(cos[positions, None], sin[positions, None]) for cos, sin in kv_cache.rotations]
        self._rotations = [(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)) for cos, sin in halves]  # [T, 1, D]
        self._attention = {
            spec: Attention(step, config, spec, kv_cache.table, kv_cache.keys.dtype, upload)
            for spec in set(config.attention_specs)
        }

    def add_norm(self, residual: Tensor, update: Tensor | None, gain: Tensor) -> Tensor:
        if update is not None:
            residual += update
        return self._norm(residual, gain)

    def attend(self, layer: int, qkv: Tensor, q_gain: Tensor | None = None, k_gain: Tensor | None = None) -> Tensor:
        heads, kv_heads, size = self._config.num_heads, self._config.num_kv_heads, self._config.head_dim
        spec = self._config.attention_specs[layer]
        qk, v = qkv.view(len(qkv), -1, size).split([heads + kv_heads, kv_heads], 1)
        if q_gain is not None and k_gain is not None:
            qk = torch.cat([self._norm(qk[:, :heads], q_gain), self._norm(qk[:, heads:], k_gain)], 1)
        cos, sin = self._rotations[spec.rope]
        qk = torch.addcmul(qk * cos, qk.roll(size // 2, -1), sin).to(qkv.dtype)
        keys, values = self._kv_cache.keys[layer], self._kv_cache.values[layer]
        keys.index_copy_(0, self._slots, qk[:, heads:])
        values.index_copy_(0, self._slots, v)
        return self._attention[spec](qk[:, :heads], keys, values).flatten(1)

    def gated(self, gate_up: Tensor) -> Tensor:
        return _gated(self._config, gate_up)

    def mix(self, experts: Experts, x: Tensor) -> Tensor:
        return mix(self._config, experts, x)

    def _norm(self, x: Tensor, gain: Tensor) -> Tensor:
        return F.rms_norm(x.float(), gain.shape, gain, self._config.norm_eps).to(x.dtype)


def mix(config: ModelConfig, experts: Experts, x: Tensor) -> Tensor:
    """Each expert that was chosen multiplies its own tokens. The host reads the choices, so this is not for a GPU."""
    assert config.moe is not None
    active = config.moe.active
    weights, chosen = experts.router(x).softmax(1, dtype=torch.float32).topk(active)
    if config.moe.normalized:
        weights /= weights.sum(1, keepdim=True)
    order = chosen.view(-1).argsort()
    groups = x[order // active].split(chosen.view(-1).bincount().tolist())
    outputs = [
        F.linear(_gated(config, F.linear(tokens, experts.gate_up[expert])), experts.down[expert])
        for expert, tokens in enumerate(groups)
        if len(tokens)
    ]
    by_token = torch.cat(outputs)[order.argsort()].view(len(x), active, -1)
    return (by_token * weights[:, :, None]).sum(1).to(x.dtype)


def _gated(config: ModelConfig, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, 1)
    return (F.gelu(gate, approximate="tanh") if config.gelu else F.silu(gate)).mul_(up)
