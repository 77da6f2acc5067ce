"""Encodes chats with a vision-language model's processor, which turns images into pixels and placeholder tokens."""

import importlib.util
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from scaffolding.errors import ConfigError, PromptError, PromptTooLong, ScaffoldingError
from scaffolding.extras import needs_extra
from scaffolding.types.prompt import Prompt
from scaffolding.workers.common import chat_template, hub
from scaffolding.workers.common.tokenizer import CachedEncoder, Tokenizer
from scaffolding.workers.hf_generate.batch import EncodedPrompt

_MODALITIES = "image", "video", "audio"


def load_processor(folder: Path, config: Any, model: str, options: dict[str, Any]) -> Any:
    """Return the checkpoint's image processor, or None if it has none. Raise if it does not know one of `options`."""
    from transformers import PROCESSOR_MAPPING, AutoProcessor

    # A model that was fine-tuned on text is often saved without one.
    if not any(folder.glob("*processor_config.json")):
        return None
    with needs_extra("images", f"The vision-language model {model}"):
        import PIL  # noqa: F401
    loader, advice = AutoProcessor, ""
    try:
        processor_cls: Any = PROCESSOR_MAPPING.get(type(config), None)
        if (
            processor_cls
            and "video_processor" in processor_cls.get_attributes()
            and importlib.util.find_spec("torchvision") is None
        ):
            loader, advice = without_video(processor_cls), " (installing torchvision may help)"
        processor = loader.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise ConfigError(f"Cannot load the processor of {model}{advice}: {hub.first_line(error)}") from error
    if not hasattr(processor, "image_processor"):
        return None
    # The processor would silently ignore a misspelt option.
    if unknown := options.keys() - processor.image_processor.valid_kwargs.__annotations__.keys():
        raise ConfigError(f"The image processor of {model} has no option {min(unknown)!r}: drop it from image_options.")
    return processor


def template_supports_images(processor: Any) -> bool:
    """Whether the processor has a chat template that writes a placeholder for an image."""
    text = {"type": "text", "text": "Why?"}
    chats = ([{"role": "user", "content": parts}] for parts in ([text], [{"type": "image"}, text]))
    try:
        return len({processor.apply_chat_template(chat, tokenize=False) for chat in chats}) == 2
    except Exception:  # A template is arbitrary Jinja code, so unexpected input can raise any error.
        return False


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


def protect_placeholders(processor: Any, config: Any) -> frozenset[int]:
    """Mark the media tokens as special, so that a message's text cannot inject them. Return the placeholders' ids."""
    from transformers import AddedToken

    hf_tokenizer = processor.tokenizer
    named = [getattr(owner, f"{kind}_token_id", None) for owner in (processor, config) for kind in _MODALITIES]
    placeholders = frozenset(token for token in named if isinstance(token, int))
    framing = {str(value) for name, value in vars(processor).items() if name.endswith(("_token", "_tag"))}
    for index, token in hf_tokenizer.added_tokens_decoder.items():
        if not token.special and (index in placeholders or token.content in framing):
            hf_tokenizer.add_tokens([AddedToken(token.content, special=True, normalized=False)], special_tokens=True)
    return placeholders


class VisionProcessor:
    """Turns a chat, with or without images, into an `EncodedPrompt`."""

    def __init__(self, processor: Any, tokenizer: Tokenizer, context: int, options: dict[str, Any]) -> None:
        self._processor = processor
        self._hf_tokenizer = processor.tokenizer
        self._tokenizer = tokenizer
        self._context = context
        self._options = options
        self.encode = CachedEncoder(self._encode, 8)  # The cache is small, since pixels take tens of megabytes.

    def _encode(self, prompt: Prompt, variables: str | None) -> EncodedPrompt:
        messages = prompt.messages or ()
        self._tokenizer.check_size(sum(len(message.content) for message in messages))
        text = chat_template.render_chat(
            self._hf_tokenizer,
            messages,
            add_generation_prompt=True,
            escaped=True,
            processor=self._processor,
            variables=variables,
            split_thoughts=True,
        )
        chat_template.check_unicode(text)
        has_bos = bool(self._hf_tokenizer.bos_token) and text.startswith(self._hf_tokenizer.bos_token)
        fields = self._process(prompt, text, add_special_tokens=not has_bos)
        ids = fields.pop("input_ids")[0].tolist()
        fields.pop("attention_mask", None)
        per_token = [name for name, each in fields.items() if each.shape[:2] == (1, len(ids)) and "pixel" not in name]
        token_inputs = {name: fields.pop(name)[0] for name in per_token}
        if chat_template.ESCAPE in text:
            ids, sources = self._unescape(ids)
            token_inputs = {name: each[sources] for name, each in token_inputs.items()}
        if len(ids) >= self._context:
            raise PromptTooLong(
                f"The prompt has {len(ids)} tokens with its images, and the context holds {self._context} with the "
                "answer: shorten it, or use fewer images."
            )
        return EncodedPrompt(tuple(ids), token_inputs, fields)

    def _process(self, prompt: Prompt, text: str, **options: Any) -> dict[str, torch.Tensor]:
        options |= {"return_tensors": "pt", "truncation": False}
        if not prompt.images:
            return {"input_ids": self._hf_tokenizer([text], verbose=False, **options)["input_ids"]}
        try:
            images = [image.to_pil() for image in prompt.images]
            fields = self._processor(text=[text], images=[images], **options | self._options)
            return {name: torch.as_tensor(each) for name, each in fields.items() if each is not None}
        except ScaffoldingError:
            raise
        except Exception as error:  # Each model family has its own limits on image sizes, shapes and counts.
            raise PromptError(f"The model's processor refuses these images: {hub.first_line(error)}") from error

    def _unescape(self, ids: list[int]) -> tuple[list[int], list[int]]:
        """Tokenize escaped special tokens again as plain text, since the processor tokenized the escapes too.

        Return the new ids, and for each one the old position from which its per-token inputs are copied.
        """
        special = {index for index, token in self._hf_tokenizer.added_tokens_decoder.items() if token.special}
        tokens: list[int] = []
        sources: list[int] = []
        for _, group in groupby(range(len(ids)), lambda at: ids[at] in special):
            positions = list(group)
            run = [ids[at] for at in positions]
            if chat_template.ESCAPE in (text := self._hf_tokenizer.decode(run, clean_up_tokenization_spaces=False)):
                plain = text.replace(chat_template.ESCAPE, "")
                run = self._hf_tokenizer.encode(
                    plain, add_special_tokens=False, split_special_tokens=True, verbose=False
                )
                positions = positions[-1:] * len(run)
            tokens += run
            sources += positions
        return tokens, sources
