"""Encodes whole chats with a vision-language model's processor."""

from itertools import groupby
from typing import Any

import torch

from scaffolding.errors import PromptTooLong
from scaffolding.types.prompt import Prompt
from scaffolding.workers.common.text import chat_template
from scaffolding.workers.common.text.tokenizer import CachedEncoder, Tokenizer
from scaffolding.workers.engine.vision.processor import process
from scaffolding.workers.hf_generate.batch import EncodedPrompt


def template_supports_images(processor: Any) -> bool:
    """Whether the processor has a chat template that writes a placeholder for an image."""
    text = {"type": "text", "text": "Why?"}
    chats = ([{"role": "user", "content": parts}] for parts in ([text], [{"type": "image"}, text]))
    try:
        return len({processor.apply_chat_template(chat, tokenize=False) for chat in chats}) == 2
    except Exception:  # A template is arbitrary Jinja code, so unexpected input can raise any error.
        return False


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
        if prompt.images:
            return process(self._processor, text, prompt.images, **options | self._options)
        encoded = self._hf_tokenizer([text], verbose=False, return_tensors="pt", truncation=False, **options)
        return {"input_ids": encoded["input_ids"]}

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
