"""One generation as the engine sees it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from scaffolding.types.sampling import Sampling
from scaffolding.workers.common.token_array import Tokens
from scaffolding.workers.engine.scheduler.radix_cache import Node

if TYPE_CHECKING:
    from scaffolding.workers.engine.structured.matcher import GrammarMatcher

# Of one sampled token, where asked for: log-probability, confidence, the likeliest tokens, and their log-probabilities.
TokenLogprobs: TypeAlias = tuple[float, float, list[int], list[float]]


class SamplingParams(NamedTuple):
    """The options that the device acts on. Unlike a `Sampling`, they are quick to hash."""

    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logprobs: bool
    top_logprobs: int
    confidence: bool
    guided: bool = False


_params_of = attrgetter(*SamplingParams._fields[:-1])


@dataclass(eq=False, slots=True)
class Sequence:
    """Only the engine's thread touches a sequence once it is submitted."""

    tokens: Tokens  # the prompt, the turn so far, and then whatever is sampled
    max_length: int  # it ends when `tokens` is this long
    sampling: Sampling
    seed: int
    turn_start: int  # where the prompt ends, for the penalties that leave it out
    stop_mask: int = 0  # the flags of the tokens that its request must see as they come; see alerts.py
    namespace: Hashable = None  # it shares cached tokens only with sequences that have the same

    # While it runs, tokens[: node.end] are in the prefix tree, and the later ones in the slots of its row.
    node: Node | None = None
    row: int = -1  # in the device's slot table

    prefilled: int = 0  # tokens that prefill computed for it before it first ran
    started: bool = False
    guide: "GrammarMatcher | None" = field(default=None, init=False)
    input_length: int = field(init=False)
    params: SamplingParams = field(init=False)

    def __post_init__(self) -> None:
        self.input_length = len(self.tokens)
        self.params = SamplingParams(*_params_of(self.sampling))

    def follow(self, guide: "GrammarMatcher") -> None:
        self.guide, self.params = guide, self.params._replace(guided=True)
