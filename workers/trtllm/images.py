"""A chat with images as TensorRT-LLM takes it: templated text, and the images beside it.

The library's own loader for this takes one user turn, loads a processor at each call and trusts remote code.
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
    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._decoded = lru_cache(maxsize=8)(Image.to_pil)  # the samples of a vote share their images

    @classmethod
    def of(cls, llm: Any, folder: Path) -> "ImageChat | None":
        """None unless the library has an input processor for this model, and its chat template marks images."""
        processor = getattr(llm, "input_processor", None)
        if processor is None or type(processor).__name__ == "DefaultInputProcessor":  # which ignores images
            return None
        tokenizer, legacy = llm.tokenizer.tokenizer, folder / "chat_template.json"
        template = hub.read_json(legacy).get("chat_template") if legacy.exists() else tokenizer.chat_template
        chat = cls(tokenizer, template) if isinstance(template, str) else None
        return chat if chat and chat._marks_images() else None

    def inputs(self, messages: Sequence[Message], prefix: str) -> dict[str, Any]:
        """Blocks while it decodes."""
        for text in (*(message.content for message in messages), prefix):
            chat_template.check_unicode(text)
            # The library tokenizes, so we cannot keep such text from becoming the token, or an image's place.
            if spelt := chat_template.special_tokens(self._tokenizer).search(text):
                raise PromptError(f"With images on TensorRT-LLM, no text may spell the special token {spelt[0]!r}.")
        try:
            text = self._render(
                [{"role": m.role, "content": list(map(chat_template.template_part, m.parts))} for m in messages]
            )
        except TemplateError as error:
            raise PromptError(f"The model's chat template refuses these messages: {error}") from error
        images = [self._decoded(image) for message in messages for image in message.images]
        return {"prompt": text + prefix, "multi_modal_data": {"image": images}}

    def _marks_images(self) -> bool:
        """A template for text alone fails on a list of parts, prints the list, or leaves the image out."""
        text = chat_template.template_part(_PROBE)
        try:
            bare, shown = (self._render([{"role": "user", "content": c}]) for c in ([text], [{"type": "image"}, text]))
        except (TemplateError, TypeError):
            return False
        return shown != bare and _PROBE in shown and str(text) not in shown

    def _render(self, chat: list[dict[str, Any]]) -> str:
        options = {"chat_template": self._template, "tokenize": False, "add_generation_prompt": True}
        return str(self._tokenizer.apply_chat_template(chat, **options))
