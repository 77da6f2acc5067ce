"""`CpuRunner`: the reference runner with C kernels for its linear layers, its `Ops` and its sampling."""

from torch import Tensor

from scaffolding.workers.engine.lora.manager import LoRAManager
from scaffolding.workers.engine.models.interface import Model, Ops
from scaffolding.workers.engine.models.linear import LinearMethod
from scaffolding.workers.engine.runner.cpu.ops import CpuOps
from scaffolding.workers.engine.runner.cpu.self_check import checked_kernels
from scaffolding.workers.engine.runner.reference.runner import ReferenceRunner
from scaffolding.workers.engine.runner.sampling_batch import SamplingBatch
from scaffolding.workers.engine.scheduler.batch import ForwardBatch
from scaffolding.workers.engine.scheduler.scheduler import SchedulerConfig

_LARGEST_HEAP = 1000  # for a larger `top_k`, torch's selection is faster than our heap


class CpuRunner(ReferenceRunner):
    def __init__(self, model: Model, lora_manager: LoRAManager, scheduler_config: SchedulerConfig) -> None:
        super().__init__(model, lora_manager, scheduler_config)
        self._kernels = checked_kernels()

    @staticmethod
    def linear_method() -> LinearMethod:
        return checked_kernels().linear

    def ops(self, step: ForwardBatch, positions: Tensor, slots: Tensor) -> Ops:
        return CpuOps(self._kernels, step, self.config, self.kv_cache, positions)

    @staticmethod
    def kth_highest(logits: Tensor, k: int) -> Tensor:
        return (checked_kernels() if k <= _LARGEST_HEAP else ReferenceRunner).kth_highest(logits, k)

    def sample(
        self,
        logits: Tensor,
        top_k_thresholds: Tensor | None,
        sampling_batch: SamplingBatch,
        step: ForwardBatch,
        positions: Tensor,
    ) -> Tensor:
        return self._kernels.sample(
            logits, top_k_thresholds, sampling_batch.temperature_top_p_min_p, step.decode_batch.seeds, step.positions
        )
