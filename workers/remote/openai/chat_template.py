"""Applies a model's chat template on the client, for routes that take only raw text."""

import asyncio
import os
from collections.abc import Sequence
from typing import Any

from scaffolding.concurrency import in_thread
from scaffolding.errors import ConfigError
from scaffolding.types.prompt import Message
from scaffolding.workers.common.chat_template import render_chat


class LocalChatTemplate:
    """The chat template of `source`, a Hugging Face id or a folder.

    The tokenizer is loaded on first use, because loading it imports transformers. If it cannot be loaded, the error
    begins with `reason`, which says why a template is needed.
    """

    def __init__(self, source: str | os.PathLike[str], reason: str) -> None:
        self._source = os.fspath(source)
        self._reason = reason
        self._loading = asyncio.Lock()
        self._tokenizer: Any = None
        # The BOS token that the server's tokenizer adds itself. We strip it, or the prompt would have two.
        self._server_bos = ""

    async def render(self, messages: Sequence[Message], *, add_generation_prompt: bool) -> str:
        async with self._loading:
            if self._tokenizer is None:
                self._tokenizer, self._server_bos = await in_thread(self._load)
        text = render_chat(self._tokenizer, messages, add_generation_prompt=add_generation_prompt)
        return text.removeprefix(self._server_bos)

    def _load(self) -> tuple[Any, str]:
        from scaffolding.workers.common import hub

        advice = "Pass tokenizer=, the model's Hugging Face id or folder."
        try:
            with hub.load_lock:
                tokenizer = hub.load_tokenizer(hub.fetch(self._source, None), self._source)
        except ConfigError as error:
            raise ConfigError(f"{self._reason}, so its chat template is needed here. {advice} ({error})") from error
        if not tokenizer.chat_template:
            raise ConfigError(f"{self._reason}, and {self._source} has no chat template. {advice}")
        adds_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        return tokenizer, tokenizer.bos_token if adds_bos else ""
