"""The portable runner, with compiled kernels between the matrix products and for sampling."""

from torch import Tensor

from scaffolding.workers.engine.lora.manager import Bank
from scaffolding.workers.engine.models.interface import Network, Ops
from scaffolding.workers.engine.models.linear import Packer
from scaffolding.workers.engine.runner.cpu.ops import CompiledOps
from scaffolding.workers.engine.runner.cpu.self_check import checked_kernels
from scaffolding.workers.engine.runner.reference.runner import PortableRunner
from scaffolding.workers.engine.runner.sampling_batch import Options
from scaffolding.workers.engine.scheduler.batch import Step
from scaffolding.workers.engine.scheduler.scheduler import Sizes

_LARGEST_HEAP = 1000  # for a larger `top_k`, torch's selection is faster than our heap


class CompiledRunner(PortableRunner):
    def __init__(self, decoder: Network, adapters: Bank, sizes: Sizes) -> None:
        super().__init__(decoder, adapters, sizes)
        self._kernels = checked_kernels()

    @staticmethod
    def packer() -> Packer:
        return checked_kernels().linear

    def ops(self, step: Step, positions: Tensor, slots: Tensor) -> Ops:
        return CompiledOps(self._kernels, step, self.shape, self.memory, positions)

    @staticmethod
    def kth_highest(logits: Tensor, k: int) -> Tensor:
        return (checked_kernels() if k <= _LARGEST_HEAP else PortableRunner).kth_highest(logits, k)

    def sample(self, logits: Tensor, floors: Tensor | None, options: Options, step: Step, positions: Tensor) -> Tensor:
        return self._kernels.sample(logits, floors, options.shaping, step.batch.seeds, step.positions)
