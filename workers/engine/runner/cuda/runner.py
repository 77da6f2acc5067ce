"""`CudaRunner`: runs a step as one upload and two CUDA graphs, one for the forward pass and one for sampling."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from scaffolding.types.sampling import Sampling
from scaffolding.workers.common.token_array import token_array
from scaffolding.workers.engine.lora.manager import LoRAManager
from scaffolding.workers.engine.models.interface import Model
from scaffolding.workers.engine.models.linear import LinearMethod, QuantizedMethod
from scaffolding.workers.engine.runner.base import ModelRunner, SamplerOutput
from scaffolding.workers.engine.runner.cuda.attention_plan import FIELDS, DecodePlan, plan_decode, plan_prefill
from scaffolding.workers.engine.runner.cuda.graphs import CudaGraphs, padded_sizes
from scaffolding.workers.engine.runner.cuda.kernels import elementwise, sampling
from scaffolding.workers.engine.runner.cuda.kernels.attention import AttentionMetadata, TritonAttention
from scaffolding.workers.engine.runner.cuda.kernels.gated_delta.layer import TritonGatedDelta
from scaffolding.workers.engine.runner.cuda.kernels.linear import CublasLinear
from scaffolding.workers.engine.runner.cuda.kernels.lora import FusedLoRALinear
from scaffolding.workers.engine.runner.cuda.kernels.quantized.linear import QuantizedLinear
from scaffolding.workers.engine.runner.cuda.ops import CudaOps
from scaffolding.workers.engine.runner.cuda.sampler_graph import SamplerGraph
from scaffolding.workers.engine.runner.sampling_batch import SamplingBatch
from scaffolding.workers.engine.scheduler.batch import ForwardBatch
from scaffolding.workers.engine.scheduler.radix_cache import SCRATCH_SLOT, Ints
from scaffolding.workers.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from scaffolding.workers.engine.scheduler.sequence import Sequence

_REPLAN_STEPS = 128  # sequences grow, so an old plan is redone to tile their unshared tokens too


class CudaRunner(ModelRunner):
    """Pads each step to one of a few sizes, each with a graph. Prefill chunks run in the same graph as the decodes."""

    lora_linear = FusedLoRALinear

    def __init__(self, model: Model, lora_manager: LoRAManager, scheduler_config: SchedulerConfig) -> None:
        super().__init__(model, lora_manager, scheduler_config)
        self._attention = TritonAttention(self.config, self.kv_cache, scheduler_config)
        self._graphs = CudaGraphs[Tensor](self.max_tokens)
        recurrent = self.config.recurrent is not None
        self._gated_delta = TritonGatedDelta(self.config, self.kv_cache.states, scheduler_config) if recurrent else None
        # A recurrent layer has four kernels for prefill, so steps without chunks get graphs that leave them out.
        self._decode_graphs = CudaGraphs[Tensor](scheduler_config.max_batch) if recurrent else None
        # Every graph reads its inputs from the start of this one buffer.
        length = _tiles_offset(self.max_tokens) + self._attention.max_tiles * FIELDS
        self._inputs = torch.zeros(length, dtype=torch.int32, device=self.device)
        self._metadata = {size: self._view(size) for size in self._graphs.sizes}
        # Positions come first in the buffer, so this view serves every size.
        self._positions = self._metadata[self.max_tokens].positions
        self._sampler_graph = SamplerGraph(model, self.kv_cache, self._positions, scheduler_config.max_batch)
        self._plan: DecodePlan | None = None
        self._plan_age = 0
        if self.asynchronous:
            torch.cuda.synchronize(self.device)
            if model.capturable:
                self._capture()
            self._warm_up()

    @property
    def max_tokens(self) -> int:
        return padded_sizes(super().max_tokens)[-1]

    @staticmethod
    def linear_method() -> LinearMethod:
        return CublasLinear

    @staticmethod
    def quantized_method() -> QuantizedMethod:
        return QuantizedLinear

    def forward(self, step: ForwardBatch) -> tuple[Tensor, Tensor]:
        size = self._graphs.padded(len(step.tokens))
        plan = self._decode_plan(step)
        tiles = np.concatenate([plan_prefill(step, self._attention.tiling), plan.tiles]) if step.chunks else plan.tiles
        self._write(size, tiles, step.positions, step.tokens, step.rows, step.slots, plan.suffix_start, plan.parts)
        if self._gated_delta and step.states:
            self._gated_delta.write(step.states, self.stage)
        if self._decode_graphs and not step.chunks:
            return self._decode_graphs.run(partial(self._run, prefills=False), size), self._positions
        return self._graphs.run(self._run, size), self._positions

    def sample(
        self,
        logits: Tensor,
        top_k_thresholds: Tensor | None,
        sampling_batch: SamplingBatch,
        step: ForwardBatch,
        positions: Tensor,
    ) -> Tensor:
        return sampling.sample(
            logits, top_k_thresholds, sampling_batch.temperature_top_p_min_p, sampling_batch.seeds, positions
        )

    def apply_token_bitmask(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        sampling.apply_token_bitmask(logits, rows, allowed.to(self.device, non_blocking=self.asynchronous))

    def logprobs(self, logits: Tensor, tokens: Tensor) -> Tensor:
        return sampling.logprobs(logits, tokens)

    def _score(self, hidden: Tensor, size: int) -> Tensor:
        return self._sampler_graph.scores(size)

    def _sample_tokens(
        self,
        step: ForwardBatch,
        sampling_batch: SamplingBatch,
        hidden: Tensor,
        positions: Tensor,
        commit_previous: Callable[[], None],
    ) -> SamplerOutput:
        if sampling_batch.plain:
            return SamplerOutput(self._sampler_graph.tokens(sampling_batch, self.stage))
        return super()._sample_tokens(step, sampling_batch, hidden, positions, commit_previous)

    def _fill_rows(self, step: ForwardBatch) -> None:
        """Upload each distinct prefix once, after a header that says which row gets which. One kernel copies them."""
        if not step.new_rows:
            return
        distinct = {id(slots): slots for _, slots in step.new_rows}
        starts = dict(
            zip(distinct, accumulate(map(len, distinct.values()), initial=3 * len(step.new_rows)), strict=False)
        )
        header = [field for row, slots in step.new_rows for field in (row, starts[id(slots)], len(slots))]
        joined = np.concatenate([np.array(header, np.int32), *distinct.values()])
        elementwise.fill_rows(self.kv_cache.table, self.upload(joined), len(step.new_rows))

    def _decode_plan(self, step: ForwardBatch) -> DecodePlan:
        self._plan_age += 1
        if self._plan is None or self._plan.batch is not step.decode_batch or self._plan_age > _REPLAN_STEPS:
            self._plan = plan_decode(
                step.decode_batch, step.positions[: len(step.decode_batch.sequences)], self._attention.tiling
            )
            self._plan_age = 0
        return self._plan

    def _view(self, size: int) -> AttentionMetadata:
        """The input buffer as the metadata of a step of `size` tokens: six columns, the tile count, and the tiles."""
        offset = _tiles_offset(size)
        return AttentionMetadata(*self._inputs.tensor_split([size * column for column in range(1, 7)] + [offset]))

    def _write(self, size: int, tiles: Ints, *columns: Ints) -> None:
        """Upload the fields of `AttentionMetadata`, in order.

        Padding attends to nothing, and writes to the scratch slot.
        """
        offset = _tiles_offset(size)
        joined = np.empty(offset + tiles.size, np.int32)
        table = joined[: 6 * size].reshape(6, size)
        table[:] = [[0], [0], [self.kv_cache.scratch_row], [SCRATCH_SLOT], [-1], [0]]
        for line, column in zip(table, columns, strict=False):
            line[: len(column)] = column
        joined[6 * size : offset] = len(tiles)
        joined[offset:] = tiles.reshape(-1)
        self._inputs[: len(joined)].copy_(self.stage(joined), non_blocking=True)

    def _run(self, size: int, *, prefills: bool = True) -> Tensor:
        """The forward pass, which is what a graph captures."""
        meta = self._metadata[size]
        tokens = elementwise.prepare_inputs(self.kv_cache, meta.tokens, meta.rows, meta.positions, meta.slots)
        self._attention.prepare(meta)
        rope_positions = self.images.rope_positions(meta.positions) if self.images else meta.positions
        ops = CudaOps(
            self.config, self.kv_cache, self._attention, meta, self._gated_delta,
            prefills=prefills, rope_positions=rope_positions,
        )  # fmt: skip
        images = self.images.embeddings(size) if self.images and prefills else None
        return self._sampler_graph.keep(self.model.hidden_states(tokens, ops, images))

    @torch.inference_mode()
    def _capture(self) -> None:
        pool = torch.cuda.graph_pool_handle()
        all_padding = partial(self._write, tiles=np.empty((0, FIELDS), np.int32))
        with torch.cuda.stream(self.stream):
            self._graphs.capture(self._run, pool, all_padding)
            if self._decode_graphs:
                self._decode_graphs.capture(partial(self._run, prefills=False), pool, all_padding)
            self._sampler_graph.capture(pool)
        self.uses_cuda_graphs = True

    def _warm_up(self) -> None:
        """Run a full batch, so that compiling and any lack of memory happen at start-up, and not in the first run."""
        scheduler_config = self.scheduler_config
        scheduler = Scheduler(scheduler_config)
        for _ in range(scheduler_config.max_batch):
            scheduler.add(Sequence(token_array([0]), 2, Sampling(top_p=0.9, logprobs=True), seed=0, turn_start=0))
        step = scheduler.schedule()
        assert step is not None
        self.launch(step)
        torch.cuda.synchronize(self.device)
        if not self.model.is_reward_model:
            for dtype in {self.dtype, torch.float32}:  # penalties convert the logits to float32
                logits = torch.zeros((1, self.config.vocab_size), dtype=dtype, device=self.device)
                rows = torch.zeros(1, dtype=torch.int64, device=self.device)
                self.apply_token_bitmask(logits, rows, torch.zeros((1, self.config.vocab_size), dtype=torch.uint8))


def _tiles_offset(size: int) -> int:
    """Where the tiles start in the input buffer. The tile count takes 4 ints, which keeps them 16-byte aligned."""
    return 6 * size + 4
