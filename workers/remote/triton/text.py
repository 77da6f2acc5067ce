"""What a Triton deployment leaves to its client: the chat template, token counts, and why a text ended."""

from typing import Any

from scaffolding.errors import ConfigError
from scaffolding.types.candidate import FinishReason
from scaffolding.types.tasks import Delta, GenerateTask
from scaffolding.workers.common.chat_template import render_chat


class Text:
    """With the deployed model's tokenizer, or with none."""

    def __init__(self, tokenizer: Any = None) -> None:
        self._tokenizer = tokenizer

    @classmethod
    def load(cls, model: str) -> "Text":
        from scaffolding.workers.common import hub

        with hub.loading:
            return cls(hub.load_tokenizer(hub.fetch(model), model))

    @property
    def can_continue(self) -> bool:
        """The server decodes its reply alone, and SentencePiece then drops the space that joins it to a prefix."""
        return self._tokenizer is not None and bool(self._tokenizer.decode(self._encode("of the")[-1:]) == " the")

    def render(self, task: GenerateTask) -> str:
        prompt, tokenizer = task.prompt, self._tokenizer
        if prompt.token_ids is not None:
            raise ConfigError("A Triton deployment takes text, not token ids.")
        if prompt.messages and tokenizer is not None and tokenizer.chat_template:
            chat = render_chat(tokenizer, prompt.messages, add_generation_prompt=True)
            if tokenizer.bos_token_id in tokenizer.encode(""):  # the server adds it, and two would mislead the model
                chat = chat.removeprefix(tokenizer.bos_token)
            return chat + task.prefix
        if prompt.messages and [message.role for message in prompt.messages] != ["user"]:
            raise ConfigError("Triton applies no chat template: give TritonWorker a tokenizer that has one.")
        return prompt.question + task.prefix

    def prompt_tokens(self, prompt: str) -> int:
        return 0 if self._tokenizer is None else len(self._tokenizer.encode(prompt, verbose=False))

    def read(self, reply: str, task: GenerateTask) -> Delta:
        """When in doubt, a reply was cut off and used all of `max_tokens`: it then neither votes nor earns a refund."""
        limit = task.sampling.max_tokens
        if self._tokenizer is None:
            count, doubt = len(reply.encode()), 0  # no token is shorter than a byte
        else:
            count, doubt = len(self._encode(reply)), limit // 50  # a model may spell a text less tightly than encoding
        count += 1  # the token that ended the turn
        reason: FinishReason = "end"
        if count + doubt >= limit:
            count, reason = limit, "length"
        if ends := [reply.index(stop) + len(stop) for stop in task.sampling.stop if stop in reply]:
            reply, reason = reply[: min(ends)], "stop"
        return Delta(text=reply, completion_tokens=count, finish_reason=reason)

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return ids
