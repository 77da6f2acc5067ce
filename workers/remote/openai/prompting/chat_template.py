"""Applies a model's chat template on the client, for routes that take only raw text."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

from scaffolding.concurrency import in_thread
from scaffolding.errors import ConfigError
from scaffolding.types.prompt import Message, ToolSpec
from scaffolding.workers.common import hub
from scaffolding.workers.common.text.chat_template import render_chat, without_thought
from scaffolding.workers.common.text.thinking import Thinking
from scaffolding.workers.remote.openai.prompting.rendering import RenderedPrompt, Renderer


class LocalChatTemplate(Renderer):
    """The tokenizer and chat template of `source`, a Hugging Face id or a folder. Make one with `load`."""

    def __init__(self, source: str, *, keeps_thoughts: bool) -> None:
        with hub.load_lock:
            self.folder = hub.fetch(source, None)
            self._tokenizer = tokenizer = hub.load_tokenizer(self.folder, source)
        if not tokenizer.chat_template:
            raise ConfigError(f"{source} has no chat template.")
        self._keeps_thoughts = keeps_thoughts
        self._bos = tokenizer.bos_token if tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id else ""
        self.thinking = Thinking(tokenizer, name=source)

    @classmethod
    async def load(cls, source: str | os.PathLike[str], reason: str, *, keeps_thoughts: bool = False) -> Self:
        """This imports transformers. An error begins with `reason`, which says why a template is needed.

        Without `keeps_thoughts`, the template is not shown the thoughts of earlier turns.
        """
        try:
            return await in_thread(partial(cls, os.fspath(source), keeps_thoughts=keeps_thoughts))
        except ConfigError as error:
            advice = "Pass tokenizer=, the model's Hugging Face id or folder."
            raise ConfigError(f"{reason}, so its chat template is needed here. {advice} ({error})") from error

    async def render(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec], controls: Mapping[str, Any]
    ) -> RenderedPrompt:
        variables = controls.get("chat_template_kwargs")
        text = render_chat(
            self._tokenizer,
            messages if self._keeps_thoughts else [without_thought(message)[0] for message in messages],
            add_generation_prompt=True,
            tools=tools,
            variables=json.dumps(variables) if variables else None,
            split_thoughts=True,
        )
        return RenderedPrompt(text)

    def render_finished(self, messages: Sequence[Message]) -> str:
        """A chat that ends with the model's turn, as raw text for the server's tokenizer."""
        return render_chat(self._tokenizer, messages, add_generation_prompt=False).removeprefix(self._bos)

    async def raw_prompt(self, prompt: RenderedPrompt, turn: str) -> str | Sequence[int]:
        if prompt.text.startswith(self._bos):
            return prompt.text.removeprefix(self._bos) + turn
        # The server would add a BOS token to this text, and its chat route adds none.
        return list(self._tokenizer.encode(prompt.text + turn, add_special_tokens=False, verbose=False))

    async def added_bos(self) -> str:
        return self._bos

    def other_special_tokens(self) -> re.Pattern[str]:
        """A pattern for the special tokens that are no part of a thought's tags."""
        special = {token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special}
        others = sorted(special - self.thinking.special_tokens, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, others)) or "(?!)")
