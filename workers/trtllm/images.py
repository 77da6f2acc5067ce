"""Builds TensorRT-LLM's multimodal input: the templated text, and the images in `multi_modal_data`.

The library's own input loader is not used, because it takes only one user turn, loads a processor on every call and
trusts remote code.
"""

from functools import lru_cache
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from scaffolding.errors import PromptError
from scaffolding.types.image import Image
from scaffolding.types.tasks import GenerateTask
from scaffolding.workers.common import hub
from scaffolding.workers.common.text import chat_template
from scaffolding.workers.common.text.tokenizer import Tokenizer

_PROBE = "What is this?"


class ImageChat:
    def __init__(self, hf_tokenizer: Any, template: str) -> None:
        self._hf_tokenizer, self.chat_template = hf_tokenizer, template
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

    def apply_chat_template(self, chat: list[dict[str, Any]], **options: Any) -> str:
        """With `chat_template`, this lets the object stand in for a processor."""
        return str(self._hf_tokenizer.apply_chat_template(chat, chat_template=self.chat_template, **options))

    def inputs(self, task: GenerateTask, tokenizer: Tokenizer) -> dict[str, Any]:
        """Return the input for `generate_async`, without the turn so far. This blocks while it decodes the images."""
        messages, special_token = task.prompt.messages or (), chat_template.special_tokens(self._hf_tokenizer)
        shown = map(chat_template.without_thought, messages)
        texts = [text for message, thought in shown for text in (message.content, *thought.values())]
        tags = {start for start, _, _ in tokenizer.thought_tokens.find(task.prefix)}
        for text, allowed in (*((each, set()) for each in texts), (task.prefix, tags)):
            chat_template.check_unicode(text)
            # The library tokenizes this text, so we cannot escape a special token or an image placeholder in it.
            if special := next((each for each in special_token.finditer(text) if each.start() not in allowed), None):
                raise PromptError(f"With images on TensorRT-LLM, no text may spell the special token {special[0]!r}.")
        text = chat_template.render_chat(
            self._hf_tokenizer,
            messages,
            add_generation_prompt=True,
            processor=self,
            variables=tokenizer.thinking.variables(task.sampling),
            split_thoughts=True,
        )
        images = [self._decoded(image) for image in task.prompt.images]
        return {"prompt": text, "multi_modal_data": {"image": images}}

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
        return self.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
