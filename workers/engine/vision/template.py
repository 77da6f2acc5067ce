"""Lets a chat with images be tokenized as any other, with its tools, thoughts and earlier turns' ids.

Each image becomes a mark in its message's text. Only at the template does the mark become an image part again.
"""

import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from scaffolding.errors import ConfigError
from scaffolding.types.prompt import Message, Prompt
from scaffolding.workers.common import hub
from scaffolding.workers.engine.vision.processor import has_processor, protect_placeholders

_MARK = f"\U0010fffd{secrets.randbits(128)}\U0010fffd"  # It is random, so that no message can hold it.


def with_marks(prompt: Prompt) -> Prompt:
    """The prompt with a mark for each image. Its tokens then have one placeholder for each."""

    def marked(message: Message) -> Message:
        content = "".join(part if isinstance(part, str) else _MARK for part in message.parts)
        return message.model_copy(update={"content": content, "images": (), "image_offsets": (), "token_ids": None})

    return prompt.model_copy(update={"messages": tuple(marked(m) if m.images else m for m in prompt.messages or ())})


def use_multimodal_template(hf_tokenizer: Any, hf_config: Any, folder: Path, name: str) -> None:
    """Make a vision-language model's tokenizer render chats as its processor would. This needs no image library."""
    protect_placeholders(hf_tokenizer, hf_config)
    hf_tokenizer.chat_template = _processor_template(folder, name) or hf_tokenizer.chat_template
    render = hf_tokenizer.apply_chat_template

    def rendered(content: Any) -> str:
        with suppress(Exception):  # Some templates take only lists of parts, and fail on a string or drop it.
            return str(render([{"role": "user", "content": content}], tokenize=False))
        return ""

    reads_strings, bos = "Why?" in rendered("Why?"), hf_tokenizer.bos_token
    sample = rendered("Why?" if reads_strings else [{"type": "text", "text": "Why?"}])
    # A processor lets the tokenizer add its BOS token if the template writes none, as with LLaVA.
    adds_bos = bos and hf_tokenizer.encode("a")[:1] == [hf_tokenizer.bos_token_id]
    if adds_bos and sample and not sample.startswith(bos) and isinstance(hf_tokenizer.chat_template, str):
        hf_tokenizer.chat_template = "{{ bos_token }}" + hf_tokenizer.chat_template

    def with_parts(message: dict[str, Any]) -> dict[str, Any]:
        content = message.get("content")
        if not isinstance(content, str) or (reads_strings and _MARK not in content):
            return message
        parts = [part for text in content.split(_MARK) for part in ({"type": "image"}, {"type": "text", "text": text})]
        return message | {"content": [part for part in parts[1:] if part.get("text") != ""] or parts[1:]}

    hf_tokenizer.apply_chat_template = lambda chat, **options: render(list(map(with_parts, chat)), **options)


def shows_images(hf_tokenizer: Any, placeholder: int) -> bool:
    """Whether the template writes one placeholder for an image."""
    try:
        chat = [{"role": "user", "content": f"{_MARK}Why?"}]
        return bool(hf_tokenizer.apply_chat_template(chat, return_dict=False).count(placeholder) == 1)
    except Exception:  # A template is arbitrary Jinja code, so unexpected input can raise any error.
        return False


def _processor_template(folder: Path, name: str) -> Any:
    from transformers import ProcessorMixin

    if not has_processor(folder):
        return None
    try:
        return ProcessorMixin.get_processor_dict(folder)[0].get("chat_template")
    except (OSError, ValueError, KeyError) as error:
        raise ConfigError(f"Cannot load the processor of {name}: {hub.first_line(error)}") from error
