"""`Sequence`: one generation as the scheduler and the model runner see it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from scaffolding.types.sampling import Sampling
from scaffolding.workers.common.text.token_array import Tokens
from scaffolding.workers.engine.scheduler.images import PlacedImage
from scaffolding.workers.engine.scheduler.radix_cache import Node

if TYPE_CHECKING:
    from torch import Tensor

# For one sampled token: its log-probability, the tempered one, its confidence, the top token ids, and theirs.
TokenLogprobs: TypeAlias = tuple[float, float, float, list[int], list[float]]


class Matcher(Protocol):
    """A sequence's state in a grammar. structured/matcher.py implements it."""

    def token_bitmask(self, rows: list[tuple[Any, Tokens]], *, pinned: bool) -> "Tensor":
        """The tokens that may come next in `rows`, each a matcher of the same model and its sequence's tokens.

        The result is [len(rows), W] uint8 on the host. Bit `t % 8` of byte `t // 8` is set if token t is allowed.
        """


class SamplingParams(NamedTuple):
    """The fields of a `Sampling` that the sampler reads. A tuple hashes quickly, which grouping a batch needs."""

    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logprobs: bool
    tempered_logprobs: bool
    top_logprobs: int
    confidence: bool
    has_grammar: bool = False


_params_of = attrgetter(*SamplingParams._fields[:-1])


@dataclass(eq=False, slots=True)
class Sequence:
    """The tokens of one generation, and its place in the KV cache. Once submitted, it belongs to the engine's thread.

    A token is committed when the host appends it to `tokens`. The scheduler runs ahead of that: it gives positions a
    KV slot before the host has seen their tokens. `Scheduler.roll_back` undoes the positions past `num_committed`.
    """

    tokens: Tokens  # the prompt, the turn so far, and then each sampled token that was accepted
    max_length: int  # the sequence ends when `tokens` is this long
    sampling: Sampling
    seed: int
    turn_start: int  # the length of the prompt, which the presence and frequency penalties leave out
    stop_mask: int = 0  # flags of the tokens that must go through `Request.accept`; see stop_filter.py
    namespace: Hashable = None  # only sequences with the same namespace share cached prefixes
    goes_first: bool = False  # it is admitted before the waiting sequences that lack this
    images: tuple[PlacedImage, ...] = ()  # `tokens` has negative ids for them; see images.py

    # While the sequence runs, the radix cache holds tokens[: node.end], and its row owns the slots of later positions.
    node: Node | None = None
    row: int = -1  # in the `RequestTable`, and in the device's `KVCache.table`

    prefilled: int = 0  # tokens that prefill computed for this sequence before its first decode
    started: bool = False  # its first decode has been scheduled
    speculated: int = 0  # accepted drafts that have not been reported
    family: int | None = None  # what it shares with its siblings in the drafter's index, once that has seen it
    indexed: int = 0  # how much of `tokens` that index covers
    scored: int = 0  # the prompt's positions whose `prompt_logprobs` have been scheduled
    # From the second token on: its log-probability, the top token ids, and theirs.
    prompt_logprobs: list[tuple[float, list[int], list[float]]] = field(default_factory=list)
    matcher: Matcher | None = field(default=None, init=False)
    input_length: int = field(init=False)  # the length of `tokens` before any was sampled
    params: SamplingParams = field(init=False)

    def __post_init__(self) -> None:
        self.input_length = len(self.tokens)
        self.params = SamplingParams(*_params_of(self.sampling))

    @property
    def num_committed(self) -> int:
        """How many positions have final keys and values. The last token is the next decode's input, so it has none."""
        return len(self.tokens) - 1

    def constrain(self, matcher: Matcher | None) -> None:
        """Sample only the tokens that `matcher` allows, or any. The engine notices that `params` is a new object."""
        self.matcher, self.params = matcher, self.params._replace(has_grammar=matcher is not None)
