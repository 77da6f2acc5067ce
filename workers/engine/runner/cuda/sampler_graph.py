"""The usual end of a step as one CUDA graph: the head, and for a generator the draw.

As a dozen torch calls it would take the host longer than all else in a step, and each call gives up the GIL.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scaffolding.workers.engine.models.interface import Model
from scaffolding.workers.engine.runner.cuda.graphs import Graphs
from scaffolding.workers.engine.runner.cuda.kernels import sampling
from scaffolding.workers.engine.runner.kv_cache import KVCache
from scaffolding.workers.engine.runner.sampling_batch import SamplingBatch


class SamplerGraph:
    """Its inputs lie at the same addresses in every step. Rows past the batch are padding, and may hold anything."""

    def __init__(self, model: Model, kv_cache: KVCache, positions: Tensor, max_batch: int) -> None:
        self._model, self._kv_cache, self._positions = model, kv_cache, positions
        self._graphs = Graphs[Tensor](max_batch)
        self._most = most = self._graphs.sizes[-1]
        self._hidden: Tensor | None = None  # as wide as the model's first output shows
        self._inputs = torch.zeros(6 * most, dtype=torch.int32, device=model.device)
        seeds, temperature_top_p_min_p, self._rows = self._inputs.split([2 * most, 3 * most, most])
        self._seeds, self._shaping = seeds.view(torch.int64), temperature_top_p_min_p.view(torch.float32)
        self._rows.fill_(kv_cache.scratch_row)
        self._sampling_batch: SamplingBatch | None = None

    def keep(self, hidden: Tensor) -> Tensor:
        """Copy the rows of a forward pass that can be a batch's, and return where they now are."""
        if self._hidden is None:
            self._hidden = hidden.new_zeros(self._most, hidden.shape[1])
        self._hidden[: len(hidden)] = hidden[: self._most]
        return self._hidden

    def capture(self, pool: Any) -> None:
        self._graphs.capture(self._run, pool)

    def scores(self, count: int) -> Tensor:
        return self._graphs.run(self._run, self._graphs.padded(count))

    def tokens(self, sampling_batch: SamplingBatch, stage: Callable[[NDArray[Any]], Tensor]) -> Tensor:
        """For options that are `plain`."""
        batch, most = sampling_batch.batch, self._most
        count = len(batch.sequences)
        if sampling_batch is not self._sampling_batch:
            inputs, self._sampling_batch = np.zeros(6 * most, np.int32), sampling_batch
            inputs[: 2 * count] = batch.seeds.view(np.int32)
            inputs[2 * most : 2 * most + 3 * count] = sampling_batch.host_temperature_top_p_min_p.view(np.int32).ravel()
            inputs[5 * most :] = self._kv_cache.scratch_row
            inputs[5 * most : 5 * most + count] = batch.rows
            self._inputs.copy_(stage(inputs), non_blocking=True)
        return self._graphs.run(self._run, self._graphs.padded(count))

    def _run(self, size: int) -> Tensor:
        assert self._hidden is not None
        logits = self._model.head(self._hidden[:size])
        if self._model.is_reward_model:
            return logits
        tokens = sampling.sample(logits, None, self._shaping, self._seeds, self._positions)
        self._kv_cache.keep_sampled(self._rows[:size], tokens)
        return tokens
