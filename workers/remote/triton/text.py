"""The text processing that a Triton deployment leaves to its client: chat template, token counts and finish reason."""

from typing import Any

from scaffolding.errors import ConfigError
from scaffolding.types.candidate import FinishReason
from scaffolding.types.stop_strings import find_stop
from scaffolding.types.tasks import Delta, GenerateTask
from scaffolding.workers.common.chat_template import render_chat


class TextProcessor:
    """Renders prompts and interprets replies, with the deployed model's tokenizer if the user named one."""

    def __init__(self, tokenizer: Any = None) -> None:
        self._tokenizer = tokenizer

    @classmethod
    def load(cls, model: str) -> "TextProcessor":
        from scaffolding.workers.common import hub

        with hub.load_lock:
            return cls(hub.load_tokenizer(hub.fetch(model), model))

    @property
    def can_continue(self) -> bool:
        """Whether a reply can be appended to a prefix.

        The server decodes the reply alone, and a SentencePiece tokenizer then drops its leading space.
        """
        return self._tokenizer is not None and bool(self._tokenizer.decode(self._encode("of the")[-1:]) == " the")

    def render(self, task: GenerateTask) -> str:
        prompt, tokenizer = task.prompt, self._tokenizer
        if prompt.token_ids is not None:
            raise ConfigError("A Triton deployment takes text, not token ids.")
        if prompt.messages and tokenizer is not None and tokenizer.chat_template:
            chat = render_chat(tokenizer, prompt.messages, add_generation_prompt=True)
            # The server's tokenizer adds BOS itself, and a second one would degrade the output.
            if tokenizer.bos_token_id in tokenizer.encode(""):
                chat = chat.removeprefix(tokenizer.bos_token)
            return chat + task.prefix
        if prompt.messages and [message.role for message in prompt.messages] != ["user"]:
            raise ConfigError("Triton applies no chat template: give TritonWorker a tokenizer that has one.")
        return prompt.question + task.prefix

    def prompt_tokens(self, prompt: str) -> int:
        return 0 if self._tokenizer is None else len(self._tokenizer.encode(prompt, verbose=False))

    def max_prompt_tokens(self, prompt: str) -> int:
        """An upper bound on the server's count. No token is shorter than a byte, and it may add BOS and a space."""
        return len(prompt.encode()) + 2 if self._tokenizer is None else self.prompt_tokens(prompt)

    def to_delta(self, reply: str, task: GenerateTask) -> Delta:
        """Estimate the reply's token count and finish reason, which the deployment does not report.

        A reply near `max_tokens` counts as cut off and is charged all of them. It then does not vote, and the budget is
        never undercharged.
        """
        limit = task.sampling.max_tokens
        if self._tokenizer is None:
            count, margin = len(reply.encode()), 0  # This is an upper bound, since no token is shorter than a byte.
        else:
            # The margin is 2%, since the model may have used more tokens than encoding its text again gives.
            count, margin = len(self._encode(reply)), limit // 50
        count += 1  # The end-of-turn token is not in the text.
        reason: FinishReason = "end"
        if count + margin >= limit:
            count, reason = limit, "length"
        if (end := find_stop(reply, task.sampling.stop)) is not None:
            reply, reason = reply[:end], "stop"
        return Delta(text=reply, completion_tokens=count, finish_reason=reason)

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return ids
