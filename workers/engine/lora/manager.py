"""`LoRAManager`: holds the weights of all adapters of a model, and maps each token of a step to its adapter."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scaffolding.errors import ConfigError
from scaffolding.workers.engine.lora.layer import NO_ADAPTER, PADDING_RANK, LoRALinear, LoRAMapping
from scaffolding.workers.engine.lora.peft import Adapter, LoRAWeights
from scaffolding.workers.engine.models.linear import Linear, LinearMethods
from scaffolding.workers.engine.models.quantization.weight import Weight, widened
from scaffolding.workers.engine.scheduler.batch import DecodeBatch, ForwardBatch

_RANK_MULTIPLE = 16  # `tl.dot` needs at least 16 along each dimension


class LoRAManager:
    """Every model builds its linear layers through `make_linear`, whether it has adapters or not."""

    def __init__(self, adapters: Mapping[str, Adapter], methods: LinearMethods, lora_linear: type[LoRALinear]) -> None:
        self._unplaced = dict(adapters)
        self._methods, self._lora_linear = methods, lora_linear
        self._indices: dict[str | None, int] = {None: NO_ADAPTER} | {name: index for index, name in enumerate(adapters)}
        # For each adapter and module, views into the layer's weights.
        self._views: dict[str, dict[str, LoRAWeights]] = {name: {} for name in adapters}
        self._bases: dict[str, dict[str, Tensor]] = {name: each.bases for name, each in adapters.items()}
        self.changes_vision: dict[str, bool] = {}  # by adapter
        self._mapping = LoRAMapping(torch.empty(0))
        self._mapped_batch: DecodeBatch | None = None

    def make_linear(self, parts: Mapping[str, Weight], bias: Tensor | None) -> Linear:
        """The model's `LinearFactory`.

        A layer that some adapter targets gets room for the ranks of all such adapters.
        """
        ranks = [
            {name: len(each.updates[module].lora_a) for name, each in self._unplaced.items() if module in each.updates}
            for module in parts
        ]
        if not any(ranks):
            return self._methods.fuse(list(parts.values()), bias)
        weights, width = list(parts.values()), max(sum(each.values()) for each in ranks)
        owners = torch.full((len(parts), width + -width % _RANK_MULTIPLE), PADDING_RANK, dtype=torch.int32)
        layer = self._lora_linear(weights, bias, owners.to(weights[0].device), self._mapping, self._methods)
        a_matrices, b_matrices = layer.lora_a.chunk(len(parts)), layer.lora_b.split(layer.sizes)
        for part, (module, weight) in enumerate(parts.items()):
            start = 0
            for name, rank in ranks[part].items():
                own, start = slice(start, start + rank), start + rank
                layer.owners[part, own] = self._indices[name]
                self._views[name][module] = LoRAWeights(a_matrices[part][own], b_matrices[part][:, own])
                base = self._bases[name].get(module)
                if base is not None and not torch.equal(base.to(layer.lora_b), widened(weight)):
                    raise ConfigError(f"The adapter {name!r} has its own {module}: merge it into its model instead.")
        return layer

    def load_weights(self) -> None:
        """Write the adapters' weights into the layers. Call this once the model is built."""
        while self._unplaced:
            self.write(*self._unplaced.popitem())

    def check(self, name: str, adapter: Adapter) -> None:
        """Raise `ConfigError` unless `adapter` fits the modules and ranks that were reserved for `name`."""
        views, bases = self._views[name], self._bases[name]
        for module, (lora_a, lora_b) in adapter.updates.items():
            if module not in views:
                raise ConfigError(f"The adapter {adapter.source} changes {module:.200}, which cannot be adapted here.")
            (rank, inputs), outputs = views[module].lora_a.shape, len(views[module].lora_b)
            if (lora_a.shape[1], len(lora_b)) != (inputs, outputs):
                raise ConfigError(
                    f"The adapter {adapter.source} is for another model: its {module} takes {lora_a.shape[1]} to "
                    f"{len(lora_b)} numbers, and this model's {inputs} to {outputs}."
                )
            if len(lora_a) > rank:
                raise ConfigError(f"The adapter {adapter.source} has rank {len(lora_a)}, and {name!r} room for {rank}.")
        if any(module not in bases or not torch.equal(base, bases[module]) for module, base in adapter.bases.items()):
            raise ConfigError(f"The adapter {adapter.source} has base weights of its own: merge it into its model.")

    @torch.inference_mode()
    def write(self, name: str, adapter: Adapter) -> None:
        """Overwrite the weights of `name`.

        Steps may run meanwhile, provided that none of their tokens uses this adapter.
        """
        self.check(name, adapter)
        self.changes_vision[name] = adapter.changes_vision
        for module, view in self._views[name].items():
            view.lora_a.zero_(), view.lora_b.zero_()
            if update := adapter.updates.get(module):
                view.lora_a[: len(update.lora_a)], view.lora_b[:, : len(update.lora_a)] = update
        if view.lora_b.is_cuda:  # steps run on another stream, which must see the finished copy
            torch.cuda.current_stream(view.lora_b.device).synchronize()

    def reserve(self, tokens: int, device: torch.device) -> None:
        """Allocate the mapping for the largest step, which has `tokens` tokens with its padding."""
        self._mapping.adapters = torch.full((tokens,), NO_ADAPTER, dtype=torch.int32, device=device)

    def set_batch(self, step: ForwardBatch, stage: Callable[[NDArray[Any]], Tensor]) -> None:
        """Upload the adapter index of each token of `step`, unless they are the same as in the last step."""
        if not self._views or (step.decode_batch is self._mapped_batch and not step.chunks):
            return
        batch, indices = step.decode_batch, self._indices
        owners = [indices[sequence.sampling.adapter] for sequence in (*batch.sequences, *step.prefilling)]
        by_token = np.array(owners, np.int32).repeat([1] * len(batch.sequences) + [size for _, size in step.chunks])
        self._mapping.adapters[: len(by_token)].copy_(stage(by_token), non_blocking=True)
        self._mapping.any, self._mapped_batch = max(owners) != NO_ADAPTER, batch
