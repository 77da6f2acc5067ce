"""The text processing that a Triton deployment leaves to its client: chat template, token counts and finish reason."""

import sys
from pathlib import Path
from typing import Any

from scaffolding.errors import ConfigError
from scaffolding.reasoning.formats import opener_at_end
from scaffolding.reasoning.parser import parse_turn
from scaffolding.types.candidate import FinishReason
from scaffolding.types.sampling import Sampling
from scaffolding.types.stop_strings import StopMatcher
from scaffolding.types.tasks import Delta, GenerateTask
from scaffolding.workers.common import hub
from scaffolding.workers.common.sampling_defaults import checkpoint_defaults
from scaffolding.workers.common.text.chat_template import render_chat
from scaffolding.workers.common.text.detokenizer import TurnStart
from scaffolding.workers.common.text.thinking import Thinking, turn_so_far
from scaffolding.workers.remote.triton.erased_tags import check_readable, restore_tags


class TextProcessor:
    """Renders prompts and interprets replies, with the deployed model's tokenizer if the user named one."""

    def __init__(self, tokenizer: Any = None, *, name: str = "", folder: Path | None = None) -> None:
        self._tokenizer = tokenizer
        self.thinking = None if tokenizer is None else Thinking(tokenizer, name=name)
        self.thinks = self.thinking.thinks if self.thinking else None
        self.defaults = checkpoint_defaults(folder, self.thinks)
        config = hub.read_json(folder / "config.json") if folder else {}
        # The deployment's context is the model's, unless it was given another.
        self.context: int = (config.get("text_config") or config).get("max_position_embeddings") or sys.maxsize

    @classmethod
    def load(cls, model: str) -> "TextProcessor":
        with hub.load_lock:
            folder = hub.fetch(model)
            return cls(hub.load_tokenizer(folder, model), name=model, folder=folder)

    @property
    def can_continue(self) -> bool:
        """Whether a reply can be appended to a prefix.

        The server decodes the reply alone, and a SentencePiece tokenizer then drops its leading space.
        """
        return self._tokenizer is not None and bool(self._tokenizer.decode(self._encode("of the")[-1:]) == " the")

    def render(self, task: GenerateTask) -> tuple[str, TurnStart]:
        """The text to send, which ends with the turn so far, and where in its turn the model then is."""
        prompt, is_on = self._render_prompt(task)
        opener = opener_at_end(prompt)
        start = TurnStart(turn_so_far(prompt, task.prefix, task.thought_opener), opener, is_on or bool(opener))
        if self.thinking:
            check_readable(self.thinking, prompt, start)
        return prompt + start.prefix, start

    def _render_prompt(self, task: GenerateTask) -> tuple[str, bool]:
        """The prompt's text, and whether it lets the model think."""
        prompt, tokenizer = task.prompt, self._tokenizer
        if prompt.token_ids is not None:
            raise ConfigError("A Triton deployment takes text, not token ids.")
        if prompt.messages and self.thinking and tokenizer.chat_template:
            variables = self.thinking.variables(task.sampling)
            chat = render_chat(
                tokenizer, prompt.messages, add_generation_prompt=True, variables=variables, split_thoughts=True
            )
            # The server's tokenizer adds BOS itself, and a second one would degrade the output.
            if tokenizer.bos_token_id in tokenizer.encode(""):
                chat = chat.removeprefix(tokenizer.bos_token)
            return chat, self.thinking.is_on(variables)
        if prompt.messages and [message.role for message in prompt.messages] != ["user"]:
            raise ConfigError("Triton applies no chat template: give TritonWorker a tokenizer that has one.")
        return prompt.question, False

    def prompt_tokens(self, prompt: str) -> int:
        return 0 if self._tokenizer is None else len(self._tokenizer.encode(prompt, verbose=False))

    def max_prompt_tokens(self, prompt: str) -> int:
        """An upper bound on the server's count. No token is shorter than a byte, and it may add BOS and a space."""
        return len(prompt.encode()) + 2 if self._tokenizer is None else self.prompt_tokens(prompt)

    def to_delta(self, reply: str, sampling: Sampling, start: TurnStart, prompt_tokens: int) -> Delta:
        """Estimate the reply's token count and finish reason, which the deployment does not report.

        A reply near `max_tokens` or the end of the context counts as cut off and is charged all that was left. It then
        does not vote, and the budget is never undercharged.
        """
        limit = min(sampling.max_tokens, max(1, self.context - prompt_tokens))
        if self.thinking:
            reply = restore_tags(self.thinking, start, reply)
        if self._tokenizer is None:
            count, margin = len(reply.encode()), 0  # This is an upper bound, since no token is shorter than a byte.
        else:
            # The margin is 2%, since the model may have used more tokens than encoding its text again gives.
            count, margin = len(self._encode(reply)), limit // 50
        count += 1  # The end-of-turn token is not in the text.
        reason: FinishReason = "end"
        if count + margin >= limit:
            count, reason = limit, "length"
        elif parse_turn(start.prefix + reply, start.opener).unclosed:  # The deployment's context may be shorter.
            reason = "length"
        if (end := StopMatcher(sampling, start.prefix, start.opener, thinks=start.may_think).push(reply)) is not None:
            reply, reason = reply[:end], "stop"
        return Delta(text=reply, prompt_tokens=prompt_tokens, completion_tokens=count, finish_reason=reason)

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return ids
