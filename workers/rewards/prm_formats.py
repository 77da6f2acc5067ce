"""The input format and the reward head of each family of process reward models.

An encoding ends at the position where the last step's score is read, and starts with the encoding of the earlier steps.
The prefix cache therefore holds a path's earlier steps, and scoring computes only the new one.
"""

import re
from abc import ABC, abstractmethod
from typing import Any

import torch.nn.functional as F

from scaffolding.errors import ConfigError
from scaffolding.types.prompt import Message
from scaffolding.workers.common.checkpoint import Weights
from scaffolding.workers.common.text import chat_template
from scaffolding.workers.common.text.token_array import Tokens, token_array
from scaffolding.workers.engine.models.config import ModelConfig
from scaffolding.workers.engine.models.linear import Linear
from scaffolding.workers.rewards.piece_encoder import PieceEncoder

# A Unicode noncharacter, rendered in place of a message to find its position in the template.
_PLACEHOLDER = "\U0010ffff"
_BLANK_LINES = re.compile(r"\n(?:[^\S\n]*\n)+")


class PrmFormat(ABC):
    def __init__(self, hf_tokenizer: Any) -> None:
        self._hf_tokenizer = hf_tokenizer
        self._encode_pieces = PieceEncoder(hf_tokenizer).encode

    def steps(self, text: str) -> list[str]:
        """Escape `text` and split it into steps. A blank paragraph is not one, but an empty text is one step."""
        paragraphs = _BLANK_LINES.split(chat_template.escape_special_tokens(self._hf_tokenizer, text))
        return [paragraph.strip("\n") for paragraph in paragraphs if paragraph.strip()] or [""]

    @abstractmethod
    async def encode(self, question: str, steps: list[str]) -> Tokens:
        """Tokenize a path. The question and the steps have been through `chat_template.escape_special_tokens`."""

    def head(self, config: ModelConfig, weights: Weights) -> Linear:
        """Return the head that maps hidden states [batch, hidden] to the log-probability [batch] of a good step.

        By default it is the softmax over the LM head's logits for "+" and "-".
        """
        good, bad = (self._hf_tokenizer.encode(sign, add_special_tokens=False)[-1] for sign in "+-")
        rows = weights.take("lm_head.weight", config.vocab_size, config.hidden_size)[[good, bad]].float()
        return lambda hidden: F.linear(hidden.float(), rows).log_softmax(1)[:, 0]

    def _render(self, *turns: tuple[str, str]) -> str:
        messages = [Message(role=role, content=content) for role, content in turns]
        return chat_template.render_chat(self._hf_tokenizer, messages, add_generation_prompt=False)


class Qwen(PrmFormat):
    """Qwen2.5-Math-PRM: a chat whose answer has `<extra_0>` after each step, scored by a two-layer head."""

    _SYSTEM = "Please reason step by step, and put your final answer within \\boxed{}."
    _TAG = "<extra_0>"

    def __init__(self, hf_tokenizer: Any) -> None:
        super().__init__(hf_tokenizer)
        if self._TAG not in hf_tokenizer.get_added_vocab() or not hf_tokenizer.chat_template:
            raise ConfigError(f"The convention 'qwen' needs a tokenizer with a chat template and {self._TAG}.")
        chat = self._render(("system", self._SYSTEM), ("user", _PLACEHOLDER), ("assistant", _PLACEHOLDER))
        self._before, between, _ = chat.split(_PLACEHOLDER)
        # The text up to the last special token is the same for all of a question's paths, so it is one cached piece.
        *closing, self._opening = chat_template.special_tokens(hf_tokenizer).split(between)
        self._closing = "".join(closing)

    async def encode(self, question: str, steps: list[str]) -> Tokens:
        prompt, pieces = self._before + question + self._closing, [step + self._TAG for step in steps]
        first = self._opening + pieces[0]
        pieces[:1] = [prompt, first] if self._closing else [prompt + first]
        return await self._encode_pieces(pieces)  # The pieces are split at special tokens, which no token spans.

    def head(self, config: ModelConfig, weights: Weights) -> Linear:
        width = config.hidden_size
        inner = weights.take("score.0.weight", width, width).float(), weights.take("score.0.bias", width).float()
        outer = weights.take("score.2.weight", 2, width).float(), weights.take("score.2.bias", 2).float()
        return lambda hidden: F.linear(F.linear(hidden.float(), *inner).relu(), *outer).log_softmax(1)[:, 1]


class MathShepherd(PrmFormat):
    """Math-Shepherd: plain text with a tag after each step, at which the language model predicts + or -."""

    async def encode(self, question: str, steps: list[str]) -> Tokens:
        text = f"{question} " + "\n\n".join(f"{step} ки" for step in steps)
        # It is tokenized whole, since SentencePiece tokens can span steps.
        plain = text.replace(chat_template.ESCAPE, "")
        chat_template.check_unicode(plain)
        return token_array(self._hf_tokenizer.encode(plain, split_special_tokens=True, verbose=False))


class RLHFlow(PrmFormat):
    """RLHFlow: each step is a user turn that the assistant answers with +. The score is read before the last +."""

    async def encode(self, question: str, steps: list[str]) -> Tokens:
        turns = [
            turn for step in (f"{question} {steps[0]}", *steps[1:]) for turn in (("user", step), ("assistant", "+"))
        ]
        text = self._render(*turns[:-1], ("assistant", _PLACEHOLDER)).rpartition(_PLACEHOLDER)[0]
        pieces = chat_template.special_tokens(self._hf_tokenizer).split(text)  # No token spans a special token.
        return await self._encode_pieces(pieces)


class Skywork(PrmFormat):
    """Skywork-o1-Open-PRM: each line is a step, tokenized separately. A value head scores the newline after it."""

    def steps(self, text: str) -> list[str]:
        """The model reads a blank line between paragraphs, as its authors' code has it. It begins the next step."""
        return re.split(r"(?<!\n)\n", "\n\n".join(super().steps(text)))

    async def encode(self, question: str, steps: list[str]) -> Tokens:
        pieces = [piece for step in steps for line in step.split("\n") for piece in (line, "\n")]
        return await self._encode_pieces([f"{self._hf_tokenizer.bos_token or ''}{question}\n", *pieces])

    def head(self, config: ModelConfig, weights: Weights) -> Linear:
        weight = weights.take("v_head.summary.weight", 1, config.hidden_size).float()
        bias = weights.take("v_head.summary.bias", 1).float()
        return lambda hidden: F.logsigmoid(F.linear(hidden.float(), weight, bias))[:, 0]


PRM_FORMATS: dict[str, type[PrmFormat]] = {
    "qwen": Qwen,
    "math-shepherd": MathShepherd,
    "rlhflow": RLHFlow,
    "skywork": Skywork,
}
