"""One generation as the engine sees it."""

from dataclasses import dataclass, field

from scaffolding.sampling import Sampling
from scaffolding.workers.engine.cache import Node


@dataclass(eq=False, slots=True)
class Sequence:
    """Only the engine's thread touches a sequence once it is submitted."""

    tokens: list[int]  # the prompt, the turn so far, and then whatever is sampled
    limit: int  # it ends when `tokens` is this long
    sampling: Sampling
    seed: int
    turn_start: int  # where the prompt ends, for the penalties that leave it out

    # While it runs, tokens[: node.end] are in the prefix tree, and those from there to `position` in `slots`.
    node: Node | None = None
    slots: list[int] = field(default_factory=list)
    position: int = 0  # of the next token to feed. That token may still be on the device, and not yet in `tokens`.
    row: int = -1  # in the device's slot table

    prefilled: int = 0  # tokens that prefill computed for it before it first ran
    started: bool = False
