"""The decoder's operations in compiled kernels."""

import torch
from torch import Tensor

from scaffolding.workers.engine.models.config import Architecture, Pattern
from scaffolding.workers.engine.models.interface import Experts, Ops
from scaffolding.workers.engine.runner.cpu.attention_plan import Plan
from scaffolding.workers.engine.runner.cpu.bindings import Kernels, address, has_amx, is_bf16
from scaffolding.workers.engine.runner.kv_cache import Memory
from scaffolding.workers.engine.runner.reference.attention import Prefill
from scaffolding.workers.engine.runner.reference.ops import mix
from scaffolding.workers.engine.scheduler.batch import Step


class CompiledOps(Ops):
    """For one step. Python's share of a small step is felt, so all that the layers have in common is done here."""

    def __init__(self, kernels: Kernels, step: Step, shape: Architecture, memory: Memory, positions: Tensor) -> None:
        self.positions = positions
        self._library, self._shape, self._memory = kernels.library, shape, memory
        self._tokens, self._bf16, self._threads = len(step.tokens), is_bf16(memory.keys), torch.get_num_threads()
        self._plans = {pattern: self._plan(step, pattern) for pattern in set(shape.patterns)}
        self._caches = memory.keys.data_ptr(), memory.values.data_ptr(), memory.keys[0].nbytes
        self._normed: Tensor = memory.keys.new_empty((self._tokens, shape.hidden))
        self._attended: Tensor = memory.keys.new_empty((self._tokens, shape.heads * shape.head_dim))
        self._activated: Tensor = memory.keys.new_empty((self._tokens, shape.intermediate))

    def add_norm(self, residual: Tensor, update: Tensor | None, gain: Tensor) -> Tensor:
        shape = self._shape
        tensors = self._normed.data_ptr(), address(residual), address(update), address(gain)
        self._library.add_norm(*tensors, self._tokens, shape.hidden, shape.norm_eps, self._bf16, self._threads)
        return self._normed

    def attend(self, layer: int, qkv: Tensor, q_gain: Tensor | None = None, k_gain: Tensor | None = None) -> Tensor:
        keys, values, layer_bytes = self._caches
        plan, prefill = self._plans[self._shape.patterns[layer]]
        tensors = address(qkv), keys + layer * layer_bytes, values + layer * layer_bytes
        gains, work = (address(q_gain), address(k_gain)), plan.work
        self._library.rotate_and_cache(*tensors, *gains, work, self._shape.norm_eps, self._threads)
        self._library.attend(self._attended.data_ptr(), *tensors, work, self._threads)
        if prefill:
            q = qkv.view(self._tokens, -1, self._shape.head_dim)[:, : self._shape.heads]
            chunks = torch.cat(prefill(q, self._memory.keys[layer], self._memory.values[layer]))
            self._attended[-len(chunks) :] = chunks.flatten(1)
        return self._attended

    def gated(self, gate_up: Tensor) -> Tensor:
        shape, tensors = self._shape, (self._activated.data_ptr(), address(gate_up))
        self._library.gated(*tensors, self._tokens, shape.intermediate, shape.gelu, self._bf16, self._threads)
        return self._activated

    def mix(self, experts: Experts, x: Tensor) -> Tensor:
        return mix(self._shape, experts, x)

    def _plan(self, step: Step, pattern: Pattern) -> tuple[Plan, Prefill | None]:
        """Chunks go to torch where it has matrix units for them, or where a window needs a mask that our tiles lack."""
        windowed = pattern.window is not None and step.positions.max() >= pattern.window
        to_torch = step.chunks and (windowed or (self._bf16 and has_amx()))
        prefill = Prefill(step, pattern, self._memory.table) if to_torch else None
        return Plan(step, self._shape, pattern, self._memory, with_chunks=prefill is None), prefill
