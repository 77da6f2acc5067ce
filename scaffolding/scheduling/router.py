"""Cache-aware load balancing: which of a pool's replicas a task should go to."""

import asyncio
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto

from scaffolding.scheduling.replica import Replica
from scaffolding.tracing.span import Span

SLOW = 1.5  # A replica counts as slow from this multiple of the best time per token. Less is noise.
STALE = 30.0  # seconds after which an idle replica's timings are ignored, so that it gets another chance
SPILL_SHARE = 0.07  # the share of its continued prefix tokens that a run may recompute in order to use idle replicas


class Affinity(Enum):
    """How strongly a task is tied to the replicas that hold its prefix, while those are healthy but full."""

    STRICT = auto()  # It waits for them.
    SOFT = auto()  # A new sample goes anywhere. A continuation moves if its run can afford to recompute the prefix.
    NONE = auto()  # It goes anywhere, whatever that costs.


@dataclass(eq=False, slots=True)
class Prefix:
    """A node of a run's prefix tree: the prompt, or the end of a generation that was continued."""

    tokens: int  # from the start of the prompt
    parent: "Prefix | None"
    holders: set[Replica]  # the replicas that have it in their prefix cache

    def uncached_tokens(self, replica: Replica) -> int:
        node: Prefix | None = self
        while node and replica not in node.holders:
            node = node.parent
        return max(0, self.tokens - node.tokens) if node else self.tokens


@dataclass(eq=False, slots=True)
class _Placement:
    """Where one run's work has gone."""

    home: Replica | None = None  # where its new samples go
    prompt: Prefix = field(default_factory=lambda: Prefix(0, None, set()))
    # Both are keyed by a generation's path. `writers` has the replica that wrote it, and the prefix that it continued.
    writers: dict[tuple[int, ...], tuple[Replica, Prefix | None]] = field(default_factory=dict)
    prefixes: dict[tuple[int, ...], Prefix] = field(default_factory=dict)
    allowance: float = 0.0  # tokens that it may still recompute


class Router:
    """Sends tasks to the replicas that have their prefixes cached. It chooses, and the pool occupies the slot.

    It never asks a replica what it has cached. A replica is assumed to hold what it was given and what it wrote, for as
    long as the run lasts.
    """

    def __init__(self, replicas: list[Replica]) -> None:
        self._replicas = replicas  # The pool owns this list, and updates it in place.
        self.runs: dict[Hashable, _Placement] = {}

    def any_healthy(self) -> bool:
        return any(replica.usable and not replica.health.faults for replica in self._replicas)

    def any_room(self) -> bool:
        return any(map(self._has_room, self._replicas))

    def wrote(self, run: Hashable, path: tuple[int, ...], replica: Replica, prefix: Prefix | None) -> None:
        if placement := self.runs.get(run):
            placement.writers[path] = replica, prefix

    def continuing(self, run: Hashable, source: Span) -> Prefix | None:
        """Count one more task that continues the generation `source`. None if another pool wrote that generation."""
        if (placement := self.runs.get(run)) is None or source.path not in placement.writers:
            return None
        if (prefix := placement.prefixes.get(source.path)) is None:
            writer, parent = placement.writers[source.path]
            if parent is None and not placement.prompt.tokens:
                # Only now is the prompt's length known, and with it the cost of the samples that have spilled.
                placement.prompt.tokens = source.prompt_tokens
                placement.allowance -= source.prompt_tokens * (len(placement.prompt.holders) - 1)
            tokens = source.prompt_tokens + source.completion_tokens
            prefix = placement.prefixes[source.path] = Prefix(tokens, parent or placement.prompt, {writer})
        placement.allowance += SPILL_SHARE * prefix.tokens
        return prefix

    def place(self, run: Hashable, prefix: Prefix | None, affinity: Affinity) -> Replica | None:
        """A replica with a free slot, or None if the task should wait. The caller must send the task there."""
        placement = self.runs.get(run) or self.runs.setdefault(run, _Placement())
        if prefix:
            return self._place_continuation(placement, prefix, affinity)
        return self._place_sample(placement, affinity)

    def least_loaded(self, *, for_quarantine: bool = False) -> Replica | None:
        """The best replica with a free slot. A quarantined task gets one that runs no other quarantined task."""
        free = [each for each in self._replicas if self._has_room(each) and not (for_quarantine and each.quarantined)]
        return _least_loaded(free)

    def forget(self, run: Hashable) -> None:
        if (placement := self.runs.pop(run, None)) and placement.home:
            placement.home.runs -= 1

    def _place_sample(self, placement: _Placement, affinity: Affinity) -> Replica | None:
        home = placement.home
        if home and self._has_room(home):
            return home
        keeps_home = home and _worth_waiting_for(home) and affinity is not Affinity.NONE
        if (keeps_home and affinity is Affinity.STRICT) or not (replica := self.least_loaded()):
            return None
        placement.prompt.holders.add(replica)
        if not keeps_home:
            if home:
                home.runs -= 1
            placement.home = replica
            replica.runs += 1
        return replica

    def _place_continuation(self, placement: _Placement, prefix: Prefix, affinity: Affinity) -> Replica | None:
        if holders := [each for each in prefix.holders if self._has_room(each)]:
            return _least_loaded(holders)
        tied = affinity is not Affinity.NONE and any(map(_worth_waiting_for, prefix.holders))
        if tied and affinity is Affinity.STRICT:
            return None
        costs = {each: prefix.uncached_tokens(each) for each in self._replicas if self._has_room(each)}
        least = min(costs.values(), default=0)
        if tied and least > placement.allowance:
            return None
        if replica := _least_loaded([each for each, cost in costs.items() if cost == least]):
            placement.allowance -= least
            node: Prefix | None = prefix
            while node and replica not in node.holders:  # The task's siblings can now follow it at no cost.
                node.holders.add(replica)
                node = node.parent
        return replica

    def _has_room(self, replica: Replica) -> bool:
        # A failing replica gets one probe at a time. With no healthy replica, that would only drag out the failures.
        return replica.has_free_slot and not (replica.probing and self.any_healthy())


def _worth_waiting_for(replica: Replica) -> bool:
    return replica.usable and not replica.probing


def _least_loaded(free: list[Replica]) -> Replica | None:
    """Load is relative to capacity, and is scaled up for a replica that is slow."""
    if len(free) < 2:
        return free[0] if free else None
    recent = asyncio.get_running_loop().time() - STALE
    seconds_per_token = [  # 0 where it is unknown
        each.seconds / each.tokens if each.tokens and (each.busy or each.last_finished > recent) else 0 for each in free
    ]
    best = min(filter(None, seconds_per_token), default=1.0)
    # Runs count as load too, because a search that is between two steps has no task in flight.
    costs = [
        (each.busy + each.runs + 1) / each.worker.capacity * (seconds / best if seconds > SLOW * best else 1)
        for each, seconds in zip(free, seconds_per_token, strict=True)
    ]
    return free[costs.index(min(costs))]
