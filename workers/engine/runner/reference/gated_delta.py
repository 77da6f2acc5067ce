"""Gated DeltaNet (Yang et al., 2025) in plain torch, which the CPU runner uses too.

Each value head has a matrix S. A token first decays it, S = exp(g) S, and then adds outer(k, delta), where
delta = beta (v - k S). Its output is q S. Prefill takes a block of tokens at once, by solving for all of their deltas.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from scaffolding.workers.engine.models.config import L2_NORM_EPS, ModelConfig
from scaffolding.workers.engine.models.interface import GatedDeltaWeights
from scaffolding.workers.engine.runner.state_pool import StatePool
from scaffolding.workers.engine.scheduler.batch import ForwardBatch

_BLOCK = 64  # tokens


class ReferenceGatedDelta:
    """Planned once for a step. States are updated in place, one at a time, since one layer's fits a CPU's cache."""

    def __init__(self, step: ForwardBatch, config: ModelConfig, pools: list[StatePool]) -> None:
        assert config.recurrent is not None and step.states is not None
        self._config, self._eps, self._pools = config.recurrent, config.norm_eps, pools
        self._positions = step.positions.tolist()
        self._runs, self._blocks = step.states.runs.tolist(), step.states.blocks(_BLOCK).tolist()
        self._decodes = decodes = step.states.decodes.tolist()
        width, device = self._config.conv_width, pools[0].ring.device
        window = step.positions[: len(decodes), None] + np.arange(1 - width, 1)  # [B, W] positions
        sources, _, targets = step.states.decodes.T[:, :, None].astype(np.int64) * width + window % width
        # Indices into the rows of all rings, and the positions that lie before a sequence's start.
        self._sources, self._targets, self._absent = (
            torch.from_numpy(each).to(device) for each in (sources, targets, window[:, :, None] < 0)
        )

    def __call__(self, layer: int, projected: Tensor, weights: GatedDeltaWeights) -> Tensor:
        config, pool, heads = self._config, self._pools[layer], self._config.value_heads
        mixed, z, b, a = projected.split([config.channels, config.output_size, heads, heads], 1)
        qk, v = self._convolve(mixed, weights.conv, pool.ring).tensor_split([config.channels - config.output_size], 1)
        qk = qk.unflatten(1, (2, config.key_heads, -1)).transpose(1, 2)
        qk = qk * qk.square().sum(-1, keepdim=True).add_(L2_NORM_EPS).rsqrt_()
        qk[:, :, 0] *= config.key_dim**-0.5
        qk, v = qk.repeat_interleave(heads // config.key_heads, 1), v.unflatten(1, (heads, -1))  # [T, N, 2, K]
        g, beta = -weights.decay_rate * F.softplus(a.float() + weights.dt_bias), b.float().sigmoid()
        out = v.new_empty(v.shape)
        for first, size, source, pending, target in self._blocks:
            own, state = slice(first, first + size), self._resume(pool, first, source, pending, target)
            out[own] = _advance(state, *(each[own].transpose(0, 1) for each in (qk, v, g, beta))).transpose(0, 1)
        if size := len(self._decodes):
            out[:size] = self._decode(pool, qk[:size], v[:size], g[:size].exp(), beta[:size])
        normed = F.rms_norm(out, weights.norm.shape, weights.norm, self._eps).flatten(1)
        return normed.mul_(F.silu(z.float())).to(projected.dtype)

    def _convolve(self, mixed: Tensor, weight: Tensor, ring: Tensor) -> Tensor:
        """The causal convolution and SiLU, as [T, channels] float32."""
        width, out = len(weight), weight.new_zeros(mixed.shape)
        for first, size, source, _, target in self._runs:
            position = self._positions[first]
            earlier = ring[source].roll(-position, 0)  # the W positions before this one, in order
            earlier[: max(0, width - position)] = 0
            inputs = torch.cat([earlier, mixed[first : first + size]])
            for tap in range(width):
                out[first : first + size].addcmul_(inputs[tap + 1 : tap + 1 + size], weight[tap])
            ring[target] = inputs[-width:].roll(position + size, 0)
        if size := len(self._decodes):
            windows = ring.flatten(0, 1)[self._sources].masked_fill_(self._absent, 0)
            windows[:, -1] = mixed[:size]
            ring.flatten(0, 1)[self._targets] = windows
            out[:size] = (windows * weight).sum(1)
        return F.silu(out, inplace=True)

    def _resume(self, pool: StatePool, token: int, source: int, pending: int, target: int) -> Tensor:
        """Write the matrices [N, K, V] that precede a token into the slot `target`, and return them."""
        state = pool.matrices[target]
        if not self._positions[token]:
            return state.zero_()
        if not pending:
            return state if source == target else state.copy_(pool.matrices[source])
        torch.mul(pool.matrices[source], pool.decays[source, :, None, None], out=state)
        return state.addcmul_(pool.keys[source, :, :, None], pool.deltas[source, :, None])

    def _decode(self, pool: StatePool, qk: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        """One token of each sequence. Its own update is left pending."""
        reads = [qk[token].bmm(self._resume(pool, token, *slots)) for token, slots in enumerate(self._decodes)]
        (q, k), (by_q, by_k) = qk.unbind(2), (torch.stack(reads) * decay[:, :, None, None]).unbind(2)
        delta, targets = beta[:, :, None] * (v - by_k), self._targets[:, 0] // self._config.conv_width
        pool.keys[targets], pool.deltas[targets], pool.decays[targets] = k, delta, decay
        return by_q + (q * k).sum(-1, keepdim=True) * delta


def _advance(state: Tensor, qk: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """Take a block of L tokens, update `state` in place, and return the outputs [N, L, V]. All have heads first."""
    (q, k), total, beta = qk.unbind(2), g.cumsum(1)[:, :, None], beta[:, :, None]
    between = (total - total.mT).tril_().exp_().tril_()  # the decay from token j to token i, for j <= i
    kept = total.exp()  # the decay from the block's start
    # A token's delta depends on those before it, which makes a triangular system with ones on its diagonal.
    system, alone = (k @ k.mT).mul_(between).mul_(beta), beta * (v - kept * (k @ state))
    deltas = torch.linalg.solve_triangular(system, alone, upper=False, unitriangular=True)
    out: Tensor = (kept * (q @ state)).baddbmm_((q @ k.mT).mul_(between), deltas)
    state.mul_(kept[:, -1:]).baddbmm_(k.mT, between[:, -1, :, None] * deltas)
    return out
