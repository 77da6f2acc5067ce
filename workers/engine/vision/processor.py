"""Loads and calls a vision-language model's processor, which turns images into pixels and placeholder tokens."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from scaffolding.errors import ConfigError, PromptError, ScaffoldingError
from scaffolding.extras import needs_extra
from scaffolding.types.image import Image
from scaffolding.workers.common import hub

_MODALITIES = "image", "video", "audio"


def parse_image_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(options, Mapping | None):
        raise ConfigError(f"image_options must be a dict, got {options!r:.60}")
    return dict(options or {})


def has_processor(folder: Path) -> bool:
    """A model that was fine-tuned on text is often saved without one."""
    return any(folder.glob("*processor_config.json"))


def load_processor(folder: Path, config: Any, model: str, options: dict[str, Any]) -> Any:
    """Return the checkpoint's image processor, or None if it has none. Raise if it does not know one of `options`."""
    from transformers import PROCESSOR_MAPPING, AutoProcessor

    if not has_processor(folder):
        return None
    with needs_extra("images", f"The vision-language model {model}"):
        import PIL  # noqa: F401
    loader = AutoProcessor
    try:
        processor_cls: Any = PROCESSOR_MAPPING.get(type(config), None)
        if processor_cls and "video_processor" in processor_cls.get_attributes():
            loader = without_video(processor_cls)
        processor = loader.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise ConfigError(f"Cannot load the processor of {model}: {hub.first_line(error)}") from error
    if not hasattr(processor, "image_processor"):
        return None
    # The processor would silently ignore a misspelt option.
    if unknown := options.keys() - processor.image_processor.valid_kwargs.__annotations__.keys():
        raise ConfigError(f"The image processor of {model} has no option {min(unknown)!r}: drop it from image_options.")
    return processor


def without_video(processor_cls: Any) -> Any:
    """Return a subclass without the video processor, which needs torchvision and which no prompt uses."""
    from transformers import ProcessorMixin

    parts = processor_cls.get_attributes()

    class WithoutVideo(ProcessorMixin):
        def __init__(self, *given: Any, **named: Any) -> None:
            named |= zip(parts, given, strict=False)
            named.pop("video_processor", None)
            super().__init__(**named)  # type: ignore[no-untyped-call]

        @classmethod
        def get_attributes(cls) -> list[str]:
            return [name for name in parts if name != "video_processor"]

    return type(processor_cls.__name__, (processor_cls, WithoutVideo), {})


def protect_placeholders(hf_tokenizer: Any, config: Any, processor: Any = None) -> frozenset[int]:
    """Mark the media tokens as special, so that a message's text cannot inject them. Return the placeholders' ids."""
    from transformers import AddedToken

    named = [getattr(owner, f"{kind}_token_id", None) for owner in (processor, config) for kind in _MODALITIES]
    placeholders = frozenset(token for token in named if isinstance(token, int))
    fields = vars(processor) if processor else {}
    framing = {str(value) for name, value in fields.items() if name.endswith(("_token", "_tag"))}
    for index, token in hf_tokenizer.added_tokens_decoder.items():
        if not token.special and (index in placeholders or token.content in framing):
            hf_tokenizer.add_tokens([AddedToken(token.content, special=True, normalized=False)], special_tokens=True)
    return placeholders


def process(processor: Any, text: str, images: Sequence[Image], **options: Any) -> dict[str, torch.Tensor]:
    """The model's inputs for `text`, which has one placeholder for each image."""
    try:
        decoded = [image.to_pil() for image in images]
        fields = processor(text=[text], images=[decoded], return_tensors="pt", truncation=False, **options)
        return {name: torch.as_tensor(each) for name, each in fields.items() if each is not None}
    except ScaffoldingError:
        raise
    except Exception as error:  # Each model family has its own limits on image sizes, shapes and counts.
        raise PromptError(f"The model's processor refuses these images: {hub.first_line(error)}") from error
