"""`load`: fetches a checkpoint, builds its model, sizes the KV cache, and picks the model runner for the device."""

import importlib.util
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import torch

from scaffolding.errors import ConfigError
from scaffolding.types.sampling import Sampling
from scaffolding.workers.common import hub
from scaffolding.workers.common.checkpoint import Weights
from scaffolding.workers.common.devices import MemoryReservation, pick_dtype
from scaffolding.workers.common.model_files import ModelFiles
from scaffolding.workers.common.sampling_defaults import checkpoint_defaults
from scaffolding.workers.common.thinking import Thinking
from scaffolding.workers.common.tokenizer import Tokenizer
from scaffolding.workers.engine.lora.manager import LoRAManager
from scaffolding.workers.engine.lora.peft import read_adapter
from scaffolding.workers.engine.models.config import ModelConfig, Unsupported
from scaffolding.workers.engine.models.decoder import Decoder
from scaffolding.workers.engine.models.interface import Model
from scaffolding.workers.engine.models.linear import Linear, LinearFactory
from scaffolding.workers.engine.registry import check_tokenizer, resolve_model_impl
from scaffolding.workers.engine.runner.base import ModelRunner
from scaffolding.workers.engine.runner.cpu.bindings import DTYPES
from scaffolding.workers.engine.runner.cpu.compiler import KernelsUnavailable
from scaffolding.workers.engine.runner.cpu.runner import CpuRunner
from scaffolding.workers.engine.runner.cpu.self_check import checked_kernels
from scaffolding.workers.engine.runner.memory_plan import EngineLimits, MemoryPlanner
from scaffolding.workers.engine.runner.reference.runner import ReferenceRunner
from scaffolding.workers.engine.stop_filter import StopFilter

log = logging.getLogger("scaffolding")

# Builds a reward model's head from the checkpoint's weights.
HeadLoader: TypeAlias = Callable[[ModelConfig, Weights], Linear]
# Called with transformers' config and tokenizer before any weights are fetched, so that it can refuse a model early.
RewardHead: TypeAlias = Callable[[Any, Any], HeadLoader]


@dataclass(frozen=True)
class EngineArgs:
    """The arguments of `TorchWorker`. The engine chooses any that are None."""

    model: str
    revision: str | None
    dtype: torch.dtype | None
    limits: EngineLimits
    adapters: Mapping[str, str]  # a folder or a hub id for each name


@dataclass(frozen=True)
class LoadedModel:
    runner: ModelRunner
    hf_tokenizer: Any
    tokenizer: Tokenizer
    eos_ids: frozenset[int]
    stop_filter: StopFilter
    defaults: Sampling
    files: ModelFiles


def load(args: EngineArgs, reservation: MemoryReservation, reward_head: RewardHead | None) -> LoadedModel:
    """Load a model, which blocks until it is downloaded and on the device.

    Every check that the config and the tokenizer allow is made before the weights are downloaded.
    """
    name, device = args.model, reservation.device
    try:
        with reservation, hub.load_lock:
            folder = hub.fetch(name, args.revision)
            hf_config = hub.load_config(folder, name)
            impl = resolve_model_impl(hf_config, name, generates=reward_head is None)
            dtype = args.dtype or pick_dtype(device, hf_config.model_type)
            # transformers first loads every weight in `dtype`, so its code saves nothing by 16-bit storage.
            half_parameters = _half_parameters(impl.config, hf_config) if impl.native else 0
            adapters = {adapter: read_adapter(source) for adapter, source in args.adapters.items()}
            planner = MemoryPlanner(name, impl.config, args.limits, device, dtype, half_parameters)
            planner.estimate(sum(adapter.parameters for adapter in adapters.values()))
            hf_tokenizer = hub.load_tokenizer(folder, name)
            check_tokenizer(hf_tokenizer)
            load_head = reward_head(hf_config, hf_tokenizer) if reward_head else None
            runner_type = _runner_type(impl.config, device, planner.dtype)
            lora_manager = LoRAManager(adapters, runner_type.linear_method(), runner_type.lora_linear)
            folder = hub.fetch(name, args.revision, weights=True)
            files = ModelFiles(folder)
            for adapter_name, adapter in adapters.items():
                files.set_adapter(adapter_name, adapter.folder)
            if (folder / hub.ADAPTER_CONFIG).is_file() and name not in args.adapters.values():
                log.warning(
                    "%s also holds a LoRA adapter, which is not applied. Unless it is merged into the weights, "
                    "give it with --adapter NAME=SOURCE, or adapters= in Python.",
                    name,
                )
            if impl.native:
                model = _native(planner, folder, lora_manager.make_linear, load_head)
            else:
                assert load_head is None
                model = _transformers(planner, folder, lora_manager.make_linear)
            lora_manager.load_weights()
        scheduler_config = planner.finalize(reservation.share())
        with hub.load_lock:
            runner = runner_type(model, lora_manager, scheduler_config)
    except Unsupported as error:
        advice = "use another checkpoint" if reward_head else f"use TransformersWorker, or the spec transformers:{name}"
        raise ConfigError(f"The engine cannot run {name}, since {error.reason}: {advice}.") from error
    except torch.OutOfMemoryError as error:
        raise ConfigError(
            f"{name} does not fit on {device}: use a smaller model, max_batch or cache_tokens."
        ) from error
    eos_ids = hub.token_ids("eos_token_id", folder, hf_config, hf_config.get_text_config(), hf_tokenizer)
    thinking, size = Thinking(hf_tokenizer, name=name), impl.config.vocab_size
    tokenizer = Tokenizer(hf_tokenizer, size, scheduler_config.context, eos_ids=eos_ids, thinking=thinking)
    stop_filter, defaults = (
        StopFilter(tokenizer.pieces, tokenizer.eos_ids),
        checkpoint_defaults(folder, thinking.thinks),
    )
    return LoadedModel(runner, hf_tokenizer, tokenizer, tokenizer.eos_ids, stop_filter, defaults, files)


def _half_parameters(config: ModelConfig, hf_config: Any) -> int:
    """How many parameters stay in 16 bits on a CPU that computes in float32.

    The linear layers keep a 16-bit checkpoint's weights as they are. Embeddings and MoE experts are widened.
    """
    if hf_config.dtype == torch.float32:
        return 0
    rows = config.vocab_size  # the widened parameters, in rows of `hidden_size`
    if moe := config.moe:
        rows += len(moe.layers) * moe.num_experts * 3 * moe.intermediate_size
    return config.num_parameters - rows * config.hidden_size


def _native(planner: MemoryPlanner, folder: Path, make_linear: LinearFactory, load_head: HeadLoader | None) -> Model:
    weights = Weights(folder, planner.name, planner.device, planner.dtype)
    decoder = Decoder(planner.config, weights, make_linear, load_head(planner.config, weights) if load_head else None)
    weights.check_all_taken()
    return decoder


def _transformers(planner: MemoryPlanner, folder: Path, make_linear: LinearFactory) -> Model:
    from scaffolding.workers.engine.models.hf.model import TransformersModel

    return TransformersModel(planner.config, folder, planner.name, planner.device, planner.dtype, make_linear)


def _runner_type(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> type[ModelRunner]:
    """The fastest runner that works here. The fallback is the reference runner, with a warning that says why."""
    if device.type != "cuda":
        try:
            checked_kernels()
            if dtype in DTYPES:
                return CpuRunner
            unsupported_reason = f"the CPU kernels lack {dtype}"
        except KernelsUnavailable as error:
            unsupported_reason = str(error)
    elif importlib.util.find_spec("triton") is None:
        unsupported_reason = "Triton is not installed (the extra 'gpu' has it)"
    elif config.head_dim not in (16, 32, 64, 128, 256):
        unsupported_reason = f"the kernels lack a head size of {config.head_dim}"
    elif torch.cuda.get_device_capability(device) < (8, 0):
        unsupported_reason = "the kernels need an Ampere GPU or a newer one"
    else:
        from scaffolding.workers.engine.runner.cuda.runner import CudaRunner

        return CudaRunner
    log.warning("Running on plain torch, which is slower, since %s.", unsupported_reason)
    return ReferenceRunner
