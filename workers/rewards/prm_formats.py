"""How each family of process reward models marks a step, and where its verdict is read.

Every encoding ends at the position that judges the last step, and begins with the encoding of the steps before it. So
the prefix cache holds a path's earlier steps, and scoring computes only the new one.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch.nn.functional as F

from scaffolding.errors import ConfigError
from scaffolding.types.prompt import Message
from scaffolding.workers.common import chat_template
from scaffolding.workers.common.checkpoint import Weights
from scaffolding.workers.common.token_array import Tokens, token_array
from scaffolding.workers.engine.models.config import ModelConfig
from scaffolding.workers.engine.models.linear import Linear
from scaffolding.workers.rewards.piece_encoder import PieceEncoder

_MARK = "\U0010ffff"  # stands in for a message while a template is rendered; never part of real text


class PrmFormat(ABC):
    separator = "\n\n"

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._join = PieceEncoder(tokenizer).encode

    def steps(self, text: str) -> list[str]:
        """A separator at the end closes the last step, and does not open another."""
        return chat_template.guard(self._tokenizer, text.rstrip("\n")).split(self.separator)

    @abstractmethod
    async def encode(self, question: str, steps: list[str]) -> Tokens:
        """The question and steps have been through `templates.guard`."""

    def head(self, config: ModelConfig, weights: Weights) -> Linear:
        """From hidden states to the log-probability of a good step. Unless overridden, that of "+" against "-"."""
        good, bad = (self._tokenizer.encode(sign, add_special_tokens=False)[-1] for sign in "+-")
        rows = weights.take("lm_head.weight", config.vocab_size, config.hidden_size)[[good, bad]].float()
        return lambda hidden: F.linear(hidden.float(), rows).log_softmax(1)[:, 0]

    def _render(self, *turns: tuple[str, str]) -> str:
        messages = [Message(role=role, content=content) for role, content in turns]
        return chat_template.render_chat(self._tokenizer, messages, add_generation_prompt=False)


class Qwen(PrmFormat):
    """Qwen2.5-Math-PRM: a chat whose answer has a tag after each step, and a two-layer head."""

    _SYSTEM = "Please reason step by step, and put your final answer within \\boxed{}."
    _TAG = "<extra_0>"

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        if self._TAG not in tokenizer.get_added_vocab() or not tokenizer.chat_template:
            raise ConfigError(f"The convention 'qwen' needs a tokenizer with a chat template and {self._TAG}.")
        chat = self._render(("system", self._SYSTEM), ("user", _MARK), ("assistant", _MARK))
        self._before, between, _ = chat.split(_MARK)
        # Up to the last special token, the text is the same for all paths of a question.
        *closing, self._opening = chat_template.special_tokens(tokenizer).split(between)
        self._closing = "".join(closing)

    async def encode(self, question: str, steps: list[str]) -> Tokens:
        asked, pieces = self._before + question + self._closing, [step + self._TAG for step in steps]
        first = self._opening + pieces[0]
        pieces[:1] = [asked, first] if self._closing else [asked + first]
        return await self._join(pieces)  # no token spans a special one

    def head(self, config: ModelConfig, weights: Weights) -> Linear:
        width = config.hidden_size
        inner = weights.take("score.0.weight", width, width).float(), weights.take("score.0.bias", width).float()
        outer = weights.take("score.2.weight", 2, width).float(), weights.take("score.2.bias", 2).float()
        return lambda hidden: F.linear(F.linear(hidden.float(), *inner).relu(), *outer).log_softmax(1)[:, 1]


class MathShepherd(PrmFormat):
    """Plain text with a tag after each step, at which the language model writes + or -."""

    async def encode(self, question: str, steps: list[str]) -> Tokens:
        text = f"{question} {self.separator.join(f'{step} ки' for step in steps)}"
        plain = text.replace(chat_template.GUARD, "")  # in one piece, since SentencePiece tokens can span the steps
        chat_template.check_unicode(plain)
        return token_array(self._tokenizer.encode(plain, split_special_tokens=True, verbose=False))


class RLHFlow(PrmFormat):
    """A user turn for each step, which the assistant answers with +. It is read just before the last answer."""

    async def encode(self, question: str, steps: list[str]) -> Tokens:
        turns = [
            turn for step in (f"{question} {steps[0]}", *steps[1:]) for turn in (("user", step), ("assistant", "+"))
        ]
        text = self._render(*turns[:-1], ("assistant", _MARK)).rpartition(_MARK)[0]
        return await self._join(
            chat_template.special_tokens(self._tokenizer).split(text)
        )  # no token spans a special one


class Skywork(PrmFormat):
    """Skywork-o1-Open-PRM: a line is a step, encoded by itself, and a value head reads the newline after it."""

    separator = "\n"

    async def encode(self, question: str, steps: list[str]) -> Tokens:
        pieces = [piece for step in steps for piece in (step, "\n")]
        return await self._join([f"{self._tokenizer.bos_token or ''}{question}\n", *pieces])

    def head(self, config: ModelConfig, weights: Weights) -> Linear:
        weight, bias = (
            weights.take("v_head.summary.weight", 1, config.hidden_size),
            weights.take("v_head.summary.bias", 1),
        )
        weight, bias = weight.float(), bias.float()
        return lambda hidden: F.logsigmoid(F.linear(hidden.float(), weight, bias))[:, 0]


PRM_FORMATS: dict[str, type[PrmFormat]] = {
    "qwen": Qwen,
    "math-shepherd": MathShepherd,
    "rlhflow": RLHFlow,
    "skywork": Skywork,
}
