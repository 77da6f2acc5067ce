"""Loads a model with TensorRT-LLM's LLM API, and detects which options the installed release supports."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from scaffolding.errors import ConfigError
from scaffolding.types.sampling import Sampling
from scaffolding.workers.common import hub
from scaffolding.workers.common.model_files import ModelFiles
from scaffolding.workers.common.sampling_defaults import checkpoint_defaults
from scaffolding.workers.common.text.thinking import TEMPLATE_OPTIONS, Thinking
from scaffolding.workers.common.text.tokenizer import Tokenizer
from scaffolding.workers.common.trtllm import OPTIONS_SINCE_1_3, TURN_PENALTIES, is_at_least
from scaffolding.workers.trtllm.images import ImageChat

# The module that defines each backend's `LLM` class.
BACKENDS = {"pytorch": "tensorrt_llm", "tensorrt": "tensorrt_llm._tensorrt_engine"}
COMMON_OPTIONS = frozenset({"temperature", "top_p", "top_k", "stop", "ignore_eos"}) | TEMPLATE_OPTIONS
GRAMMARS = {"json_schema": "json", "regex": "regex"}  # Maps our options to `GuidedDecodingParams` fields.

_DEFAULT_CONTEXT = 2**20  # In tokens, if the model states none. The library still refuses what does not fit.
_DEFAULT_MAX_BATCH = 256


@dataclass(frozen=True)
class LoadedLLM:
    """The library's `LLM`, with what is needed to build requests for it."""

    llm: Any
    sampling_params: Any  # The library's `SamplingParams` class.
    guided_params: Any  # The `GuidedDecodingParams` class, or None without a guided decoding backend.
    lora_request: Any
    image_chat: ImageChat | None  # Set only for a vision-language model.
    options: frozenset[str]  # The `Sampling` options that this release really applies.
    tokenizer: Tokenizer
    defaults: Sampling
    context: int
    max_input: int  # The most tokens that one request may begin with.
    max_batch: int
    files: ModelFiles


def load(model: str, backend: str, lora: Path | None, arguments: Mapping[str, Any]) -> LoadedLLM:
    """Import the library, and download and load the model. This blocks until it is ready."""
    with hub.load_lock:
        library, llm_class = _import(backend)
    folder = hub.fetch(model, arguments.get("revision"))
    config = hub.read_json(folder / "config.json")
    # A built TensorRT engine nests its fields in `pretrained_config`, and a multimodal model in `text_config`.
    config |= config.get("pretrained_config") or config.get("text_config") or {}
    guided = arguments.get("guided_decoding_backend")  # Without one, the library silently ignores grammars.
    guided_params = import_module("tensorrt_llm.sampling_params").GuidedDecodingParams if guided else None
    if backend == "pytorch" and library.__version__.startswith("1.0."):  # Its default sampler is always greedy.
        arguments = {"enable_trtllm_sampler": True} | dict(arguments)
    lora_request = None
    if lora:
        arguments = _lora_arguments(lora, backend) | dict(arguments)
        lora_request = import_module("tensorrt_llm.executor").LoRARequest(lora.name, 1, str(lora))
    try:
        llm = llm_class(str(folder) if Path(model).expanduser().is_dir() else model, **arguments)
    except Exception as error:
        raise ConfigError(f"TensorRT-LLM cannot load {model}: {' '.join(str(error).split())[:400]}") from error
    try:
        if llm.tokenizer is None:
            raise ConfigError(f"TensorRT-LLM has no tokenizer for {model}: pass tokenizer=, a model id or a folder.")
        hf_tokenizer = llm.tokenizer.tokenizer  # The library wraps a transformers tokenizer.
        # A built engine refuses a request whose `max_tokens` would pass the length that it was built for.
        built = (config.get("build_config") or {}).get("max_seq_len")
        context = built or llm.args.max_seq_len or config.get("max_position_embeddings") or _DEFAULT_CONTEXT
        # An engine's limit on inputs depends on how it was built, so its requests are not split into rounds.
        max_input = (llm.args.max_num_tokens or 0) if backend == "pytorch" else 0
        image_chat = ImageChat.of(llm, folder) if backend == "pytorch" else None
        thinking = Thinking(hf_tokenizer, processor=None if hf_tokenizer.chat_template else image_chat, name=model)
        size = max(len(hf_tokenizer), config.get("vocab_size", 0))
        eos_ids = hub.token_ids("eos_token_id", folder, config, hf_tokenizer)
        files = ModelFiles(folder)  # The library has by now downloaded a hub model's weights into this folder.
        if lora:
            files.set_adapter("of every request", lora)
        return LoadedLLM(
            llm=llm,
            sampling_params=library.SamplingParams,
            guided_params=guided_params,
            lora_request=lora_request,
            image_chat=image_chat,
            options=_supported_options(library, backend).union(GRAMMARS if guided else ()),
            tokenizer=Tokenizer(hf_tokenizer, size, context, eos_ids=eos_ids, thinking=thinking),
            defaults=checkpoint_defaults(folder, thinking.thinks),
            context=context,
            max_input=context if llm.args.enable_chunked_prefill else max_input,
            max_batch=llm.args.max_batch_size or _DEFAULT_MAX_BATCH,
            files=files,
        )
    except BaseException:
        llm.shutdown()
        raise


def _import(backend: str) -> tuple[Any, Any]:
    try:
        library = import_module("tensorrt_llm")
    except (ImportError, OSError) as error:
        raise ConfigError(
            f"TensorRTLLMWorker cannot import tensorrt_llm ({hub.first_line(error)}): "
            "run it in NVIDIA's TensorRT-LLM container, or install the library by NVIDIA's guide."
        ) from error
    try:
        return library, import_module(BACKENDS[backend]).LLM
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"TensorRT-LLM {library.__version__} has no TensorRT engine backend, which 1.3 removed: "
            "leave out backend to use PyTorch."
        ) from error


def _lora_arguments(folder: Path, backend: str) -> dict[str, Any]:
    adapter = hub.read_json(folder / "adapter_config.json")
    if not isinstance(adapter.get("r"), int):
        raise ConfigError(f"{folder / 'adapter_config.json'} has no rank 'r': give the folder of a PEFT LoRA adapter.")
    rank = max([adapter["r"], *(adapter.get("rank_pattern") or {}).values()])
    config = {"lora_dir": [str(folder)], "max_lora_rank": rank, "max_loras": 1, "max_cpu_loras": 1}
    return {"lora_config": config} | ({"enable_lora": True} if backend == "tensorrt" else {})


def _supported_options(library: Any, backend: str) -> frozenset[str]:
    """The options that take effect. `SamplingParams` accepts more, which some releases' samplers silently ignore."""
    fields = inspect.signature(library.SamplingParams).parameters
    options = set(COMMON_OPTIONS)
    if backend == "tensorrt" or is_at_least(library.__version__, 1, 3):
        options |= OPTIONS_SINCE_1_3 if "prompt_ignore_length" in fields else OPTIONS_SINCE_1_3 - TURN_PENALTIES
    # Only releases with this field guarantee the raw log-probability of the sampled token.
    if backend == "pytorch" and "logprobs_mode" in fields:
        options |= {"logprobs", "top_logprobs"}
    return frozenset(options)
