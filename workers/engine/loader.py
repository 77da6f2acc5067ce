"""From a model's name to the parts of a running engine."""

import importlib.util
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import torch

from scaffolding.errors import ConfigError
from scaffolding.workers.common import hub
from scaffolding.workers.common.checkpoint import Weights
from scaffolding.workers.common.devices import Claim, pick_dtype
from scaffolding.workers.common.tokenizer import Vocabulary
from scaffolding.workers.engine.lora.manager import Bank
from scaffolding.workers.engine.lora.peft import read_adapter
from scaffolding.workers.engine.models.config import Architecture, Unsupported
from scaffolding.workers.engine.models.decoder import Decoder
from scaffolding.workers.engine.models.interface import Network
from scaffolding.workers.engine.models.linear import Linear, Projector
from scaffolding.workers.engine.registry import check_tokenizer, path_of
from scaffolding.workers.engine.runner.base import Runner
from scaffolding.workers.engine.runner.cpu.bindings import DTYPES
from scaffolding.workers.engine.runner.cpu.compiler import Unavailable
from scaffolding.workers.engine.runner.cpu.runner import CompiledRunner
from scaffolding.workers.engine.runner.cpu.self_check import checked_kernels
from scaffolding.workers.engine.runner.memory_plan import Limits, Sizing
from scaffolding.workers.engine.runner.reference.runner import PortableRunner
from scaffolding.workers.engine.stop_filter import Alerts

log = logging.getLogger("scaffolding")

HeadLoader: TypeAlias = Callable[[Architecture, Weights], Linear]
RewardHead: TypeAlias = Callable[
    [Any, Any], HeadLoader
]  # from a config and a tokenizer, before any weights are fetched


@dataclass(frozen=True)
class Settings:
    """`TorchWorker`'s arguments. None leaves the choice to us."""

    model: str
    revision: str | None
    dtype: torch.dtype | None
    limits: Limits
    adapters: Mapping[str, str]  # a folder or a hub id for each name


@dataclass(frozen=True)
class Model:
    runner: Runner
    tokenizer: Any
    vocabulary: Vocabulary
    eos_ids: frozenset[int]
    alerts: Alerts


def load(settings: Settings, claim: Claim, reward_head: RewardHead | None) -> Model:
    """Blocks for as long as downloading and loading take. Whatever can be refused is, before the weights download."""
    name, device = settings.model, claim.device
    try:
        with claim, hub.loading:
            folder = hub.fetch(name, settings.revision)
            config = hub.load_config(folder, name)
            path = path_of(config, name, generates=reward_head is None)
            dtype = settings.dtype or pick_dtype(device, config.model_type)
            narrow = _narrow(path.shape, config) if path.native else 0  # transformers loads all in `dtype` at first
            adapters = {adapter: read_adapter(source) for adapter, source in settings.adapters.items()}
            sizing = Sizing(name, path.shape, settings.limits, device, dtype, narrow)
            sizing.foresee(sum(adapter.parameters for adapter in adapters.values()))
            tokenizer = hub.load_tokenizer(folder, name)
            check_tokenizer(tokenizer)
            load_head = reward_head(config, tokenizer) if reward_head else None
            runner_type = _runner_type(path.shape, device, sizing.dtype)
            bank = Bank(adapters, runner_type.packer(), runner_type.adapted)
            folder = hub.fetch(name, settings.revision, weights=True)
            if (folder / hub.ADAPTER_CONFIG).is_file() and name not in settings.adapters.values():
                log.warning(
                    "%s also holds a LoRA adapter, which is not applied. Unless it is merged into the weights, "
                    "give it with --adapter NAME=SOURCE, or adapters= in Python.",
                    name,
                )
            if path.native:
                network = _native(sizing, folder, bank.project, load_head)
            else:
                assert load_head is None
                network = _generic(sizing, folder, bank.project)
            bank.fill()
        sizes = sizing.settle(claim.share())
        with hub.loading:
            runner = runner_type(network, bank, sizes)
    except Unsupported as error:
        advice = "use another checkpoint" if reward_head else f"use TransformersWorker, or the spec transformers:{name}"
        raise ConfigError(f"The engine cannot run {name}, since {error.reason}: {advice}.") from error
    except torch.OutOfMemoryError as error:
        raise ConfigError(
            f"{name} does not fit on {device}: use a smaller model, max_batch or cache_tokens."
        ) from error
    vocabulary = Vocabulary(tokenizer, path.shape.vocab, sizes.context)
    eos_ids = hub.token_ids("eos_token_id", folder, config, config.get_text_config(), tokenizer)
    return Model(runner, tokenizer, vocabulary, frozenset(eos_ids), Alerts(vocabulary.pieces, eos_ids))


def _narrow(shape: Architecture, config: Any) -> int:
    """A CPU's products keep a 16-bit checkpoint's weights in 16 bits. Embeddings and experts do not go through them."""
    if config.dtype == torch.float32:
        return 0
    rows = shape.vocab  # each of `hidden` numbers
    if mixture := shape.mixture:
        rows += len(mixture.layers) * mixture.experts * 3 * mixture.intermediate
    return shape.parameters - rows * shape.hidden


def _native(model: Sizing, folder: Path, project: Projector, load_head: HeadLoader | None) -> Network:
    weights = Weights(folder, model.name, model.device, model.dtype)
    decoder = Decoder(model.shape, weights, project, load_head(model.shape, weights) if load_head else None)
    weights.check_all_taken()
    return decoder


def _generic(model: Sizing, folder: Path, project: Projector) -> Network:
    from scaffolding.workers.engine.models.hf.model import GenericNetwork

    return GenericNetwork(model.shape, folder, model.name, model.device, model.dtype, project)


def _runner_type(shape: Architecture, device: torch.device, dtype: torch.dtype) -> type[Runner]:
    if device.type != "cuda":
        try:
            checked_kernels()
            if dtype in DTYPES:
                return CompiledRunner
            obstacle = f"the CPU kernels lack {dtype}"
        except Unavailable as error:
            obstacle = str(error)
    elif importlib.util.find_spec("triton") is None:
        obstacle = "Triton is not installed (the extra 'gpu' has it)"
    elif shape.head_dim not in (16, 32, 64, 128, 256):
        obstacle = f"the kernels lack a head size of {shape.head_dim}"
    elif torch.cuda.get_device_capability(device) < (8, 0):
        obstacle = "the kernels need an Ampere GPU or a newer one"
    else:
        from scaffolding.workers.engine.runner.cuda.runner import TritonRunner

        return TritonRunner
    log.warning("Running on plain torch, which is slower, since %s.", obstacle)
    return PortableRunner
