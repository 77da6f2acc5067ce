"""Builds TensorRT-LLM's multimodal input: the templated text, and the images in `multi_modal_data`.

The library's own input loader is not used, because it takes only one user turn, loads a processor on every call and
trusts remote code.
"""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from scaffolding.errors import PromptError
from scaffolding.types.image import Image
from scaffolding.types.prompt import Message
from scaffolding.workers.common import chat_template, hub

_PROBE = "What is this?"


class ImageChat:
    def __init__(self, hf_tokenizer: Any, template: str) -> None:
        self._hf_tokenizer, self._template = hf_tokenizer, template
        self._decoded = lru_cache(maxsize=8)(Image.to_pil)  # The samples of a vote share their images.

    @classmethod
    def of(cls, llm: Any, folder: Path) -> "ImageChat | None":
        """Return None unless the library has an input processor for this model, and its template supports images."""
        processor = getattr(llm, "input_processor", None)
        if processor is None or type(processor).__name__ == "DefaultInputProcessor":  # The default one ignores images.
            return None
        hf_tokenizer, legacy = llm.tokenizer.tokenizer, folder / "chat_template.json"
        template = hub.read_json(legacy).get("chat_template") if legacy.exists() else hf_tokenizer.chat_template
        chat = cls(hf_tokenizer, template) if isinstance(template, str) else None
        return chat if chat and chat._template_supports_images() else None

    def inputs(self, messages: Sequence[Message], prefix: str) -> dict[str, Any]:
        """Return the input for `generate_async`. This blocks while it decodes the images."""
        for text in (*(message.content for message in messages), prefix):
            chat_template.check_unicode(text)
            # The library tokenizes this text, so we cannot escape a special token or an image placeholder in it.
            if special := chat_template.special_tokens(self._hf_tokenizer).search(text):
                raise PromptError(f"With images on TensorRT-LLM, no text may spell the special token {special[0]!r}.")
        try:
            text = self._render(
                [{"role": m.role, "content": list(map(chat_template.template_part, m.parts))} for m in messages]
            )
        except TemplateError as error:
            raise PromptError(f"The model's chat template refuses these messages: {error}") from error
        images = [self._decoded(image) for message in messages for image in message.images]
        return {"prompt": text + prefix, "multi_modal_data": {"image": images}}

    def _template_supports_images(self) -> bool:
        """A text-only template fails on a list of content parts, prints the list, or drops the image."""
        text = chat_template.template_part(_PROBE)
        try:
            without_image, with_image = (
                self._render([{"role": "user", "content": c}]) for c in ([text], [{"type": "image"}, text])
            )
        except (TemplateError, TypeError):
            return False
        return with_image != without_image and _PROBE in with_image and str(text) not in with_image

    def _render(self, chat: list[dict[str, Any]]) -> str:
        options = {"chat_template": self._template, "tokenize": False, "add_generation_prompt": True}
        return str(self._hf_tokenizer.apply_chat_template(chat, **options))
