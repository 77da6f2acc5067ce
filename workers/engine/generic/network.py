"""A `Network` made of transformers' own code for a model. Shapes are as in ../network.py."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig

from scaffolding.errors import ConfigError
from scaffolding.workers import hub
from scaffolding.workers.engine.architecture import Architecture, Unsupported
from scaffolding.workers.engine.generic import projections
from scaffolding.workers.engine.generic.halves import Halves
from scaffolding.workers.engine.generic.interface import EAGER
from scaffolding.workers.engine.generic.probe import LENGTH, Probe, own_logits, sequence, trial
from scaffolding.workers.engine.generic.settings import for_inference, skip_checks
from scaffolding.workers.engine.generic.watch import host_use
from scaffolding.workers.engine.linear import Projector
from scaffolding.workers.engine.network import Ops
from scaffolding.workers.engine.weights import CONSTANTS, check_unquantized

log = logging.getLogger("scaffolding")


class GenericNetwork:
    judges = False

    def __init__(
        self, shape: Architecture, folder: Path, name: str, device: torch.device, dtype: torch.dtype, project: Projector
    ) -> None:
        self.shape, self.device, self.dtype = shape, device, dtype
        with trial():
            model = _load(folder, name, dtype).to(device)
            tokens, probe = sequence(shape.vocab).to(device), Probe(shape, device, LENGTH)
            expected = own_logits(model, tokens)
            if not expected.isfinite().all():
                raise ConfigError(f"{name} gives logits that are not finite in {dtype}: use another dtype.")
            self._halves = Halves(model, shape, dtype, tokens)
            skip_checks(model)
            with projections.called_by_token(model, len(probe.tokens), dtype) as called, host_use(device) as waits:
                self._halves.hidden_states(probe.tokens, probe.positions, probe.attend)
            self.capturable = not waits
            taken = projections.take_over(model, called)
            hidden = self._halves.hidden_states(probe.tokens, probe.positions, probe.attend)
            if not _agree(self.head(hidden[probe.rows]), expected, dtype):
                raise Unsupported("its logits on the engine differ from its own")
        for projection in taken:
            projection.hand_over(project)
        if waits and device.type == "cuda":
            log.warning("Running %s without CUDA graphs, which is slower, since it calls %s.", name, min(waits))
        if shape.context < model.config.max_position_embeddings:
            log.warning(
                "%s is limited to %d tokens, past which its rope changes: for more, use TransformersWorker.",
                name,
                shape.context,
            )

    def hidden_states(self, tokens: Tensor, ops: Ops) -> Tensor:
        return self._halves.hidden_states(tokens, ops.positions, ops.attend)

    def head(self, hidden: Tensor, /) -> Tensor:
        return self._halves.head(hidden).to(self.dtype)


def _load(folder: Path, name: str, dtype: torch.dtype) -> Any:
    check_unquantized(folder, name)
    try:
        with hub.without_adapter(folder) as plain:
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                plain,
                dtype=dtype,
                attn_implementation=EAGER,
                trust_remote_code=False,
                generation_config=GenerationConfig(),  # it refuses some of the checkpoint's, which we do not use
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that the report names them
            )
    except Exception as error:
        raise ConfigError(f"{name} has no whole weights: fetch or save it again. ({hub.first_line(error)})") from error
    model, report = loaded
    if missing := report["missing_keys"]:
        raise ConfigError(f"{name} lacks the tensor {min(missing)}, which its config calls for.")
    if mismatched := report["mismatched_keys"]:
        tensor, found, wanted = min(mismatched)
        raise ConfigError(f"{name} has {tensor} as {tuple(found)}, and its config calls for {tuple(wanted)}.")
    if left := [key for key in report["unexpected_keys"] if not CONSTANTS.search(key)]:
        raise ConfigError(f"{name} has tensors that its config does not call for, such as {min(left)}.")
    return for_inference(model)


def _agree(ours: Tensor, theirs: Tensor, dtype: torch.dtype) -> bool:
    """By the median row, since rounding alone can send a token to another expert."""
    ours, theirs = ours.float(), theirs.float()
    rounding = 2 * torch.finfo(dtype).eps * theirs.square().mean(1).sqrt()  # GPT-2's logits are all near -100
    allowed = (5e-3 if dtype.itemsize > 2 else 0.15) * theirs.std(1) + rounding
    return bool(((ours - theirs).std(1) - allowed).median() <= 0)
