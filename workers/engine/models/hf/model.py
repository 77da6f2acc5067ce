"""`TransformersModel`: a `Model` that runs transformers' own code. Shapes are defined in ../interface.py."""

import logging
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from scaffolding.errors import ConfigError
from scaffolding.workers.common.checkpoint import check_unquantized
from scaffolding.workers.common.pretrained import from_pretrained_strict
from scaffolding.workers.engine.models.config import ModelConfig, Unsupported
from scaffolding.workers.engine.models.hf import linear
from scaffolding.workers.engine.models.hf.attention import EAGER
from scaffolding.workers.engine.models.hf.backbone import BackboneAndHead
from scaffolding.workers.engine.models.hf.dispatch_modes import find_host_syncs
from scaffolding.workers.engine.models.hf.probe import LENGTH, ProbeBatch, probe_tokens, reference_logits, trial_run
from scaffolding.workers.engine.models.hf.settings import for_inference, skip_checks
from scaffolding.workers.engine.models.interface import ImageEmbeddings, Ops
from scaffolding.workers.engine.models.linear import LinearFactory

log = logging.getLogger("scaffolding")


class TransformersModel:
    """Loading checks the patched model's logits against its own, and finds out whether a CUDA graph can capture it."""

    is_reward_model = False

    def __init__(
        self,
        config: ModelConfig,
        folder: Path,
        name: str,
        device: torch.device,
        dtype: torch.dtype,
        make_linear: LinearFactory,
    ) -> None:
        self.config, self.device, self.dtype = config, device, dtype
        check_unquantized(folder, name)
        with trial_run():
            model = from_pretrained_strict(AutoModelForCausalLM, folder, name, dtype=dtype, attn_implementation=EAGER)
            model = for_inference(model).to(device)
            tokens, probe = probe_tokens(config.vocab_size).to(device), ProbeBatch(config, device, LENGTH)
            expected = reference_logits(model, tokens)
            if not expected.isfinite().all():
                raise ConfigError(f"{name} gives logits that are not finite in {dtype}: use another dtype.")
            self._parts = BackboneAndHead(model, config, dtype, tokens)
            skip_checks(model)
            with linear.track_linear_calls(model, len(probe.tokens), dtype) as called, find_host_syncs(device) as syncs:
                self._parts.hidden_states(probe.tokens, probe.positions, probe.attend)
            taken = linear.patch_linears(model, called)
            hidden = self._parts.hidden_states(probe.tokens, probe.positions, probe.attend)[probe.rows]
            with find_host_syncs(device) as head_syncs:
                logits = self.head(hidden)
            syncs |= head_syncs
            self.capturable = not syncs
            if not _agree(logits, expected, dtype):
                raise Unsupported("its logits on the engine differ from its own")
        for projection in taken:
            projection.bind(make_linear)
        if syncs and device.type == "cuda":
            log.warning("Running %s without CUDA graphs, which is slower, since it calls %s.", name, min(syncs))
        if config.context < model.config.max_position_embeddings:
            log.warning(
                "%s is limited to %d tokens, past which its rope changes: for more, use TransformersWorker.",
                name,
                config.context,
            )

    def hidden_states(self, tokens: Tensor, ops: Ops, images: ImageEmbeddings | None = None) -> Tensor:
        assert images is None
        return self._parts.hidden_states(tokens, ops.positions, ops.attend)

    def head(self, hidden: Tensor, /) -> Tensor:
        return self._parts.head(hidden).to(self.dtype)


def _agree(ours: Tensor, theirs: Tensor, dtype: torch.dtype) -> bool:
    """Whether the logits agree on the median row.

    Rounding alone can route a token to another expert, and spoil a row.
    """
    ours, theirs = ours.float(), theirs.float()
    rounding = 2 * torch.finfo(dtype).eps * theirs.square().mean(1).sqrt()  # GPT-2's logits are all near -100
    allowed = (5e-3 if dtype.itemsize > 2 else 0.15) * theirs.std(1) + rounding
    return bool(((ours - theirs).std(1) - allowed).median() <= 0)
