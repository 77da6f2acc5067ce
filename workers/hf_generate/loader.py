"""From a model's name to all that is needed to run it."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from scaffolding.errors import ConfigError
from scaffolding.types.prompt import Prompt
from scaffolding.types.tasks import GenerateTask
from scaffolding.workers.common import hub
from scaffolding.workers.common.devices import MemoryReservation, pick_dtype
from scaffolding.workers.common.pretrained import check_quantization, load_model, model_class
from scaffolding.workers.common.tokenizer import Tokenizer, token_decoder_of
from scaffolding.workers.engine.request import Request
from scaffolding.workers.hf_generate.batch import Encoded, Network
from scaffolding.workers.hf_generate.batching_checks import try_out
from scaffolding.workers.hf_generate.detokenizer import DecodingRequest, DecodingTokenizer
from scaffolding.workers.hf_generate.memory_plan import check_fit
from scaffolding.workers.hf_generate.vision import Vision, load_processor, protect_placeholders, shows_images

_OPEN_CONTEXT = 32768  # tokens, for models that state no limit, such as Mamba, BLOOM and T5


@dataclass(frozen=True)
class Settings:
    model: str
    revision: str | None
    dtype: torch.dtype | None
    max_context: int | None
    image_options: dict[str, Any]


class Checkpoint:
    """Loading blocks. Whatever can be refused is, before the weights download."""

    def __init__(self, settings: Settings, reservation: MemoryReservation) -> None:
        name, device = settings.model, reservation.device
        with reservation, hub.loading:
            folder = hub.fetch(name, settings.revision)
            config = hub.load_config(folder, name)
            kind, sees = model_class(config, name)
            quantized = check_quantization(config, name, device)
            dtype = settings.dtype or pick_dtype(device, config.model_type)
            check_fit(kind, config, name, device, dtype)
            hf_tokenizer = hub.load_tokenizer(folder, name)
            processor = load_processor(folder, config, name, settings.image_options) if sees else None
            if settings.image_options and not processor:
                raise ConfigError(f"{name} takes no images: drop image_options.")
            self._placeholders = protect_placeholders(processor, config) if processor else frozenset()
            hf_tokenizer = processor.tokenizer if processor else hf_tokenizer
            start = _decoder_start(folder, config, name)
            folder = hub.fetch(name, settings.revision, weights=True)
            try:
                model = load_model(kind, folder, config, name, device, dtype, quantized=quantized)
            except torch.OutOfMemoryError as error:
                raise ConfigError(f"{name} does not fit on {device}: use a smaller or a quantized model.") from error

        self.context = _context(config, settings.max_context)
        self._eos_ids = frozenset(_ids("eos_token_id", folder, config, hf_tokenizer))
        self._tokenizer = _tokenizer(hf_tokenizer, config, self.context)
        self.sees = shows_images(processor) if processor else False
        self._vision = None
        if processor and processor.chat_template:
            self._vision = Vision(processor, self._tokenizer, self.context, settings.image_options)
        self._text = lru_cache(maxsize=256)(Encoded)  # equal prompts must be one object
        self.network = Network(model, min(self._eos_ids, default=0), start)
        with hub.loading:
            self.traits = try_out(
                self.network, hf_tokenizer, self._vision if self.sees else None, name, quantized=quantized
            )

    def prepare(self, task: GenerateTask) -> tuple[Encoded, Request]:
        """Raises `PromptError` or `ConfigError` for a task that the model cannot take."""
        prompt = self._encode(task.prompt)
        if not self._placeholders.isdisjoint(task.prefix_ids or ()):  # one that the model wrote has no image to go with
            kept = tuple(token for token in task.prefix_ids or () if token not in self._placeholders)
            task = task.model_copy(update={"prefix_ids": kept})
        kind = DecodingRequest if isinstance(self._tokenizer, DecodingTokenizer) else Request
        return prompt, kind(prompt.ids, task, self._tokenizer, self._eos_ids, self.context)

    def _encode(self, prompt: Prompt) -> Encoded:
        if prompt.images and not self.sees:
            raise ConfigError("This model has no processor and chat template for images: use a vision-language one.")
        if self._vision and prompt.messages is not None:
            return self._vision.encode(prompt)
        return self._text(tuple(self._tokenizer.encode_prompt(prompt)))


def _tokenizer(hf_tokenizer: Any, config: Any, context: int) -> Tokenizer:
    size = config.get_text_config(decoder=True).vocab_size
    # An encoder-decoder's turn begins a text, and only `decode` knows how that is spelled.
    decodes = config.is_encoder_decoder or token_decoder_of(hf_tokenizer) is None
    return (DecodingTokenizer if decodes else Tokenizer)(hf_tokenizer, size, context)


def _context(config: Any, asked: int | None) -> int:
    limits = (getattr(config.get_text_config(), name, None) for name in ("max_position_embeddings", "max_seq_len"))
    stated = next((limit for limit in limits if limit and limit > 0), None)
    return int(min(stated, asked or stated) if stated else asked or _OPEN_CONTEXT)


def _ids(field: str, folder: Path, config: Any, hf_tokenizer: Any = None) -> list[int]:
    return hub.token_ids(field, folder, config, config.get_text_config(decoder=True), hf_tokenizer)


def _decoder_start(folder: Path, config: Any, name: str) -> tuple[int, ...]:
    if not config.is_encoder_decoder:
        return ()
    if not (start := _ids("decoder_start_token_id", folder, config) or _ids("bos_token_id", folder, config)):
        raise ConfigError(f"{name} names no token to begin its answer with: set decoder_start_token_id in its config.")
    return start[0], *_ids("forced_bos_token_id", folder, config)[:1]  # such as a translation's language
