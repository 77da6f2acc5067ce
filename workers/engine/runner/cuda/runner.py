"""A step as one upload and two CUDA graphs: the forward pass, and its ending."""

from collections.abc import Callable
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from scaffolding.types.sampling import Sampling
from scaffolding.workers.common.token_array import token_array
from scaffolding.workers.engine.lora.manager import Bank
from scaffolding.workers.engine.models.interface import Network
from scaffolding.workers.engine.models.linear import Packer
from scaffolding.workers.engine.runner.base import Chosen, Runner
from scaffolding.workers.engine.runner.cuda.attention_plan import FIELDS, DecodePlan, plan_decode, plan_prefill
from scaffolding.workers.engine.runner.cuda.graphs import Graphs, padded_sizes
from scaffolding.workers.engine.runner.cuda.kernels import elementwise, sampling
from scaffolding.workers.engine.runner.cuda.kernels.attention import Attention, Work
from scaffolding.workers.engine.runner.cuda.kernels.linear import Product
from scaffolding.workers.engine.runner.cuda.kernels.lora import FusedAdapted
from scaffolding.workers.engine.runner.cuda.ops import TritonOps
from scaffolding.workers.engine.runner.cuda.sampler_graph import Ending
from scaffolding.workers.engine.runner.sampling_batch import Options
from scaffolding.workers.engine.scheduler.batch import Step
from scaffolding.workers.engine.scheduler.radix_cache import SCRATCH_SLOT, Ints
from scaffolding.workers.engine.scheduler.scheduler import Batcher, Sizes
from scaffolding.workers.engine.scheduler.sequence import Sequence

_REPLAN_STEPS = 128  # a batch's own tokens grow, and in time are worth cutting into tiles


class TritonRunner(Runner):
    """Steps are padded to a few sizes, each with a graph. Prefill chunks ride in the same graph as the decodes."""

    adapted = FusedAdapted

    def __init__(self, decoder: Network, adapters: Bank, sizes: Sizes) -> None:
        super().__init__(decoder, adapters, sizes)
        self._attention = Attention(self.shape, self.memory, sizes)
        self._graphs = Graphs[Tensor](self.most_tokens)
        # Every graph reads its inputs from the start of this one buffer.
        length = _tiles_offset(self.most_tokens) + self._attention.most_tiles * FIELDS
        self._inputs = torch.zeros(length, dtype=torch.int32, device=self.device)
        self._work = {size: self._view(size) for size in self._graphs.sizes}
        self._positions = self._work[self.most_tokens].positions  # they come first, whatever the size
        self._ending = Ending(decoder, self.memory, self._positions, sizes.max_batch)
        self._plan: DecodePlan | None = None
        self._plan_age = 0
        if self.asynchronous:
            torch.cuda.synchronize(self.device)
            if decoder.capturable:
                self._capture()
            self._warm_up()

    @property
    def most_tokens(self) -> int:
        return padded_sizes(super().most_tokens)[-1]

    @staticmethod
    def packer() -> Packer:
        return Product

    def forward(self, step: Step) -> tuple[Tensor, Tensor]:
        size = self._graphs.padded(len(step.tokens))
        plan = self._decode_plan(step)
        tiles = np.concatenate([plan_prefill(step, self._attention.tiling), plan.tiles]) if step.chunks else plan.tiles
        self._write(size, tiles, step.positions, step.tokens, step.rows, step.slots, plan.own_start, plan.parts)
        return self._graphs.run(self._run, size), self._positions

    def sample(self, logits: Tensor, floors: Tensor | None, options: Options, step: Step, positions: Tensor) -> Tensor:
        return sampling.sample(logits, floors, options.shaping, options.seeds, positions)

    def forbid(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        sampling.forbid(logits, rows, allowed.to(self.device, non_blocking=self.asynchronous))

    def logprobs(self, logits: Tensor, tokens: Tensor) -> Tensor:
        return sampling.logprobs(logits, tokens)

    def _judge(self, hidden: Tensor, size: int) -> Tensor:
        return self._ending.verdicts(size)

    def _draw(
        self, step: Step, options: Options, hidden: Tensor, positions: Tensor, catch_up: Callable[[], None]
    ) -> Chosen:
        if options.plain:
            return Chosen(self._ending.tokens(options, self.stage))
        return super()._draw(step, options, hidden, positions, catch_up)

    def _fill_rows(self, step: Step) -> None:
        """One upload holds each distinct prefix once, after a header that says which row gets which."""
        if not step.new_rows:
            return
        distinct = {id(slots): slots for _, slots in step.new_rows}
        starts = dict(
            zip(distinct, accumulate(map(len, distinct.values()), initial=3 * len(step.new_rows)), strict=False)
        )
        header = [field for row, slots in step.new_rows for field in (row, starts[id(slots)], len(slots))]
        joined = np.concatenate([np.array(header, np.int32), *distinct.values()])
        elementwise.fill_rows(self.memory.table, self.upload(joined), len(step.new_rows))

    def _decode_plan(self, step: Step) -> DecodePlan:
        self._plan_age += 1
        if self._plan is None or self._plan.batch is not step.batch or self._plan_age > _REPLAN_STEPS:
            self._plan = plan_decode(step.batch, step.positions[: len(step.batch.sequences)], self._attention.tiling)
            self._plan_age = 0
        return self._plan

    def _view(self, size: int) -> Work:
        offset = _tiles_offset(size)
        return Work(*self._inputs.tensor_split([size * column for column in range(1, 7)] + [offset]))

    def _write(self, size: int, tiles: Ints, *columns: Ints) -> None:
        """Upload the fields of `Work`, in its order. Padding attends to nothing and writes to scratch."""
        offset = _tiles_offset(size)
        joined = np.empty(offset + tiles.size, np.int32)
        table = joined[: 6 * size].reshape(6, size)
        table[:] = [[0], [0], [self.memory.scratch_row], [SCRATCH_SLOT], [-1], [0]]
        for line, column in zip(table, columns, strict=False):
            line[: len(column)] = column
        joined[6 * size : offset] = len(tiles)
        joined[offset:] = tiles.reshape(-1)
        self._inputs[: len(joined)].copy_(self.stage(joined), non_blocking=True)

    def _run(self, size: int) -> Tensor:
        work = self._work[size]
        tokens = elementwise.enter(self.memory, work.tokens, work.rows, work.positions, work.slots)
        self._attention.prepare(work)
        ops = TritonOps(self.shape, self.memory, self._attention, work)
        return self._ending.keep(self.decoder.hidden_states(tokens, ops))

    @torch.inference_mode()
    def _capture(self) -> None:
        pool = torch.cuda.graph_pool_handle()
        with torch.cuda.stream(self.stream):
            self._graphs.capture(self._run, pool, lambda size: self._write(size, np.empty((0, FIELDS), np.int32)))
            self._ending.capture(pool)
        self.graphed = True

    def _warm_up(self) -> None:
        """Sample for a full batch, so that compiling, and any lack of memory, come now and not in the first run."""
        sizes = self.sizes
        batcher = Batcher(sizes)
        for _ in range(sizes.max_batch):
            batcher.add(Sequence(token_array([0]), 2, Sampling(top_p=0.9, logprobs=True), seed=0, turn_start=0))
        step = batcher.schedule()
        assert step is not None
        self.launch(step)
        torch.cuda.synchronize(self.device)
        if not self.decoder.judges:
            for dtype in {self.dtype, torch.float32}:  # penalties widen the logits
                logits = torch.zeros((1, self.shape.vocab), dtype=dtype, device=self.device)
                rows = torch.zeros(1, dtype=torch.int64, device=self.device)
                self.forbid(logits, rows, torch.zeros((1, self.shape.vocab), dtype=torch.uint8))


def _tiles_offset(size: int) -> int:
    return 6 * size + 4
