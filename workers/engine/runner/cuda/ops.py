"""The decoder's operations in Triton kernels."""

from torch import Tensor

from scaffolding.workers.engine.models.config import ModelConfig
from scaffolding.workers.engine.models.interface import Experts, Ops
from scaffolding.workers.engine.models.linear import Linear
from scaffolding.workers.engine.runner.cuda.kernels import elementwise, qkv_rope, swiglu
from scaffolding.workers.engine.runner.cuda.kernels.attention import Attention, AttentionMetadata
from scaffolding.workers.engine.runner.cuda.kernels.linear import CublasLinear
from scaffolding.workers.engine.runner.cuda.kernels.moe import mix
from scaffolding.workers.engine.runner.cuda.kernels.rope import rotate_and_cache
from scaffolding.workers.engine.runner.kv_cache import KVCache


class CudaOps(Ops):
    """For one padded size of a step."""

    def __init__(self, config: ModelConfig, kv_cache: KVCache, attention: Attention, work: AttentionMetadata) -> None:
        self.positions = work.positions
        self._config, self._kv_cache, self._attention, self._work = config, kv_cache, attention, work

    def add_norm(self, residual: Tensor, update: Tensor | None, gain: Tensor) -> Tensor:
        return elementwise.add_norm(residual, update, gain, self._config.norm_eps)

    def attend(self, layer: int, qkv: Tensor, q_gain: Tensor | None = None, k_gain: Tensor | None = None) -> Tensor:
        rotate_and_cache(qkv, layer, q_gain, k_gain, self._config, self._kv_cache, self.positions, self._work.slots)
        return self._attention(qkv, layer, self._work)

    def project_and_attend(self, layer: int, qkv: Linear, x: Tensor, head_norms: tuple[Tensor, ...]) -> Tensor:
        if not (isinstance(qkv, CublasLinear) and qkv_rope.pays(x, self._config)):
            return super().project_and_attend(layer, qkv, x, head_norms)
        (q_gain, k_gain), work = head_norms or (None, None), self._work
        queries = qkv_rope.project_and_cache(
            qkv, x, layer, q_gain, k_gain, self._config, self._kv_cache, work.positions, work.slots
        )
        return self._attention(queries, layer, work)

    def gated(self, gate_up: Tensor) -> Tensor:
        return elementwise.gated(gate_up, self._config.gelu)

    def project_and_gate(self, gate_up: Linear, x: Tensor) -> Tensor:
        if isinstance(gate_up, CublasLinear) and gate_up.bias is None and swiglu.pays(x, gate_up.weight):
            return swiglu.gated_product(x, gate_up.weight, self._config.gelu)
        return super().project_and_gate(gate_up, x)

    def mix(self, experts: Experts, x: Tensor) -> Tensor:
        return mix(self._config, experts, x, self._work.slots)
