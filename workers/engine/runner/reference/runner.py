"""A step in plain torch."""

import numpy as np
import torch
from torch import Tensor

from scaffolding.workers.engine.models.interface import Ops
from scaffolding.workers.engine.runner.base import Runner
from scaffolding.workers.engine.runner.reference.ops import PortableOps
from scaffolding.workers.engine.runner.reference.sampling import sample
from scaffolding.workers.engine.runner.sampling_batch import Options
from scaffolding.workers.engine.scheduler.batch import Step


class PortableRunner(Runner):
    def forward(self, step: Step) -> tuple[Tensor, Tensor]:
        tokens, rows, positions, slots = map(self.upload, (step.tokens, step.rows, step.positions, step.slots))
        tokens = self.memory.enter(tokens, rows, positions, slots)
        return self.decoder.hidden_states(tokens, self.ops(step, positions, slots)), positions

    def ops(self, step: Step, positions: Tensor, slots: Tensor) -> Ops:
        return PortableOps(step, self.shape, self.memory, positions, slots, self.upload)

    def sample(self, logits: Tensor, floors: Tensor | None, options: Options, step: Step, positions: Tensor) -> Tensor:
        return sample(logits, floors, options.shaping, step.batch.seeds, step.positions[: len(logits)])

    def forbid(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        forbidden = np.unpackbits(~allowed.numpy(), axis=1, count=logits.shape[1], bitorder="little").view(bool)
        if len(rows) == len(logits):
            logits.masked_fill_(self.upload(forbidden), -torch.inf)
        else:
            logits[rows] = logits[rows].masked_fill_(self.upload(forbidden), -torch.inf)

    def logprobs(self, logits: Tensor, tokens: Tensor) -> Tensor:
        return logits.log_softmax(1, dtype=torch.float32).gather(1, tokens[:, None].long())[:, 0]
