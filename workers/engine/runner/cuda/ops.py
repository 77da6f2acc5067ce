"""`CudaOps`: the model's `Ops` on Triton kernels. It picks a fused kernel where that beats cuBLAS."""

from collections.abc import Mapping

from torch import Tensor

from scaffolding.workers.engine.models.config import HeadShape, ModelConfig
from scaffolding.workers.engine.models.interface import Experts, GatedDeltaWeights, Ops
from scaffolding.workers.engine.models.linear import Linear
from scaffolding.workers.engine.runner.cuda.kernels import elementwise, qkv_rope, swiglu
from scaffolding.workers.engine.runner.cuda.kernels.attention import AttentionMetadata
from scaffolding.workers.engine.runner.cuda.kernels.gated_delta.layer import TritonGatedDelta
from scaffolding.workers.engine.runner.cuda.kernels.linear import CublasLinear
from scaffolding.workers.engine.runner.cuda.kernels.moe import fused_moe
from scaffolding.workers.engine.runner.cuda.kernels.quantized.linear import QuantizedLinear
from scaffolding.workers.engine.runner.cuda.kernels.rope import rotate_and_cache
from scaffolding.workers.engine.runner.cuda.step_inputs import StepInputs
from scaffolding.workers.engine.runner.kv_cache import KVCache


class CudaOps(Ops):
    """Built for one padded step size, and used while that size's graph is captured.

    Without `prefills`, the step has only decodes.
    """

    def __init__(
        self,
        config: ModelConfig,
        kv_cache: KVCache,
        inputs: Mapping[HeadShape, StepInputs],
        meta: AttentionMetadata,
        gated_delta: TritonGatedDelta | None,
        *,
        prefills: bool,
        rope_positions: Tensor,
    ) -> None:
        self.positions = meta.positions
        self._gated_delta, self._prefills, self._rope_positions = gated_delta, prefills, rope_positions
        self._config, self._kv_cache, self._inputs, self._metadata = config, kv_cache, inputs, meta

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, norm_weight: Tensor) -> Tensor:
        return elementwise.add_rms_norm(residual, update, norm_weight, self._config.norm_eps)

    def attend(
        self,
        layer: int,
        qkv: Tensor,
        q_norm: Tensor | None = None,
        k_norm: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        slots = self._metadata.slots
        rotate_and_cache(qkv, layer, q_norm, k_norm, self._config, self._kv_cache, self._rope_positions, slots)
        return self._attention(qkv, layer, sinks)

    def project_and_attend(
        self, layer: int, qkv: Linear, x: Tensor, qk_norms: tuple[Tensor, ...], sinks: Tensor | None
    ) -> Tensor:
        if not (isinstance(qkv, CublasLinear) and qkv_rope.is_faster(x, self._config)):
            return super().project_and_attend(layer, qkv, x, qk_norms, sinks)
        (q_norm, k_norm), meta = qk_norms or (None, None), self._metadata
        queries = qkv_rope.project_and_cache(
            qkv, x, layer, q_norm, k_norm, self._config, self._kv_cache, self._rope_positions, meta.slots
        )
        return self._attention(queries, layer, sinks)

    def gated_delta(self, layer: int, projected: Tensor, weights: GatedDeltaWeights) -> Tensor:
        assert self._gated_delta is not None
        return self._gated_delta(layer, projected, weights, self.positions, prefills=self._prefills)

    def act_and_mul(self, gate_up: Tensor) -> Tensor:
        return elementwise.act_and_mul(gate_up[None], self._config.gelu, gate_up.dtype)

    def project_and_gate(self, gate_up: Linear, x: Tensor) -> Tensor:
        if isinstance(gate_up, CublasLinear) and gate_up.bias is None and swiglu.is_faster(x, gate_up.weight):
            return swiglu.fused_swiglu(x, gate_up.weight, self._config.gelu)
        if isinstance(gate_up, QuantizedLinear):
            return elementwise.act_and_mul(gate_up.split_k(x), self._config.gelu, x.dtype)
        return super().project_and_gate(gate_up, x)

    def fused_moe(self, experts: Experts, x: Tensor, logits: Tensor) -> Tensor:
        return fused_moe(self._config, experts, x, logits, self._metadata.slots)

    def _attention(self, qkv: Tensor, layer: int, sinks: Tensor | None) -> Tensor:
        inputs = self._inputs[self._config.head_shape(self._config.attention_specs[layer])]
        return inputs.attention(qkv, layer, inputs.metadata[len(qkv)], sinks)
