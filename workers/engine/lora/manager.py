"""All adapters of one model: where their weights lie, and which of them each token of a step takes."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scaffolding.errors import ConfigError
from scaffolding.workers.engine.lora.layer import BASE, NOBODY, Choice, LoRALinear
from scaffolding.workers.engine.lora.peft import Adapter, Update
from scaffolding.workers.engine.models.linear import Linear, LinearMethod, joined
from scaffolding.workers.engine.scheduler.batch import DecodeBatch, ForwardBatch

_RANK_GRAIN = 16  # a GPU multiplies no fewer


class LoRAManager:
    """A model is built through `make_linear`, whether it has adapters or not."""

    def __init__(self, adapters: Mapping[str, Adapter], pack: LinearMethod, adapted: type[LoRALinear]) -> None:
        self._unplaced = dict(adapters)
        self._pack, self._adapted = pack, adapted
        self._indices: dict[str | None, int] = {None: BASE} | {name: index for index, name in enumerate(adapters)}
        self._places: dict[str, dict[str, Update]] = {name: {} for name in adapters}  # views into the products
        self._bases: dict[str, dict[str, Tensor]] = {name: each.bases for name, each in adapters.items()}
        self._choice = Choice(torch.empty(0))
        self._chosen_for: DecodeBatch | None = None

    def make_linear(self, parts: dict[str, Tensor], bias: Tensor | None) -> Linear:
        """A `LinearFactory`."""
        ranks = [
            {name: len(each.updates[module].down) for name, each in self._unplaced.items() if module in each.updates}
            for module in parts
        ]
        if not any(ranks):
            return self._pack(joined(parts.values()), bias)
        weights, width = list(parts.values()), max(sum(each.values()) for each in ranks)
        owners = torch.full((len(parts), width + -width % _RANK_GRAIN), NOBODY, dtype=torch.int32)
        product = self._adapted(weights, bias, owners.to(weights[0].device), self._choice, self._pack)
        downs, ups = product.down.chunk(len(parts)), product.up.split(product.sizes)
        for part, (module, weight) in enumerate(parts.items()):
            start = 0
            for name, rank in ranks[part].items():
                own, start = slice(start, start + rank), start + rank
                product.owners[part, own] = self._indices[name]
                self._places[name][module] = Update(downs[part][own], ups[part][:, own])
                if (base := self._bases[name].get(module)) is not None and not torch.equal(base.to(weight), weight):
                    raise ConfigError(f"The adapter {name!r} has its own {module}: merge it into its model instead.")
        return product

    def fill(self) -> None:
        """Call this once the model is built."""
        while self._unplaced:
            self.write(*self._unplaced.popitem())

    def check(self, name: str, adapter: Adapter) -> None:
        """Raise unless `adapter` fits the room that `name` has."""
        places, bases = self._places[name], self._bases[name]
        for module, (down, up) in adapter.updates.items():
            if module not in places:
                raise ConfigError(f"The adapter {adapter.source} changes {module:.200}, which cannot be adapted here.")
            (rank, inputs), outputs = places[module].down.shape, len(places[module].up)
            if (down.shape[1], len(up)) != (inputs, outputs):
                raise ConfigError(
                    f"The adapter {adapter.source} is for another model: its {module} takes {down.shape[1]} to "
                    f"{len(up)} numbers, and this model's {inputs} to {outputs}."
                )
            if len(down) > rank:
                raise ConfigError(f"The adapter {adapter.source} has rank {len(down)}, and {name!r} room for {rank}.")
        if any(module not in bases or not torch.equal(base, bases[module]) for module, base in adapter.bases.items()):
            raise ConfigError(f"The adapter {adapter.source} has base weights of its own: merge it into its model.")

    @torch.inference_mode()
    def write(self, name: str, adapter: Adapter) -> None:
        """Steps may run meanwhile, so long as no token takes this adapter."""
        self.check(name, adapter)
        for module, place in self._places[name].items():
            place.down.zero_(), place.up.zero_()
            if update := adapter.updates.get(module):
                place.down[: len(update.down)], place.up[:, : len(update.down)] = update
        if place.up.is_cuda:  # steps run on another stream
            torch.cuda.current_stream(place.up.device).synchronize()

    def reserve(self, tokens: int, device: torch.device) -> None:
        """For the largest step, with its padding."""
        self._choice.adapters = torch.full((tokens,), BASE, dtype=torch.int32, device=device)

    def set_batch(self, step: ForwardBatch, stage: Callable[[NDArray[Any]], Tensor]) -> None:
        if not self._places or (step.decode_batch is self._chosen_for and not step.chunks):
            return
        batch, indices = step.decode_batch, self._indices
        owners = [indices[sequence.sampling.adapter] for sequence in (*batch.sequences, *step.prefilling)]
        by_token = np.array(owners, np.int32).repeat([1] * len(batch.sequences) + [size for _, size in step.chunks])
        self._choice.adapters[: len(by_token)].copy_(stage(by_token), non_blocking=True)
        self._choice.any, self._chosen_for = max(owners) != BASE, batch
