"""Which of a pool's replicas a task should go to."""

import asyncio
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import IntEnum

from scaffolding.scheduling.replica import Replica
from scaffolding.tracing.span import Span

SLOW = 1.5  # times the best pace; less than this is noise
STALE = 30.0  # seconds after which an idle replica's pace is no longer held against it
SPILL_SHARE = 0.07  # of the prefix tokens that a run continues, which it may compute again to use idle replicas


class Reach(IntEnum):
    """How far a task may go from the replicas that hold its prefix, while they are merely full."""

    STAY = 0
    SPILL = 1  # a new sample goes anywhere, and a continuation where its run can afford to compute the prefix again
    MOVE = 2  # anywhere, whatever it costs


@dataclass(eq=False, slots=True)
class Prefix:
    """A node of a run's tree: the prompt, or the end of a generation that was continued."""

    tokens: int  # from the start of the prompt
    parent: "Prefix | None"
    holders: set[Replica]

    def missing(self, replica: Replica) -> int:
        node: Prefix | None = self
        while node and replica not in node.holders:
            node = node.parent
        return max(0, self.tokens - node.tokens) if node else self.tokens


@dataclass(eq=False, slots=True)
class _Placed:
    """Where one run's work has gone."""

    home: Replica | None = None  # where its new samples go
    prompt: Prefix = field(default_factory=lambda: Prefix(0, None, set()))
    writers: dict[tuple[int, ...], tuple[Replica, Prefix | None]] = field(default_factory=dict)  # by the task's path
    prefixes: dict[tuple[int, ...], Prefix] = field(default_factory=dict)  # likewise
    allowance: float = 0.0  # tokens that it may still compute twice


class Router:
    """Keeps tasks with their prefixes. It reads the pool's list of replicas, and changes no load.

    A replica is taken to hold what it was given and what it wrote, for as long as the run lasts.
    """

    def __init__(self, replicas: list[Replica]) -> None:
        self._replicas = replicas
        self.runs: dict[Hashable, _Placed] = {}

    def any_healthy(self) -> bool:
        return any(replica.usable and not replica.faults for replica in self._replicas)

    def any_room(self) -> bool:
        return any(map(self._has_room, self._replicas))

    def wrote(self, run: Hashable, path: tuple[int, ...], replica: Replica, prefix: Prefix | None) -> None:
        if placed := self.runs.get(run):
            placed.writers[path] = replica, prefix

    def continuing(self, run: Hashable, source: Span) -> Prefix | None:
        """Note one more task that goes on from the generation `source`. None if that was not written in this pool."""
        if (placed := self.runs.get(run)) is None or source.path not in placed.writers:
            return None
        if (prefix := placed.prefixes.get(source.path)) is None:
            writer, parent = placed.writers[source.path]
            if parent is None and not placed.prompt.tokens:  # only now is it known what spilling the samples cost
                placed.prompt.tokens = source.prompt_tokens
                placed.allowance -= source.prompt_tokens * (len(placed.prompt.holders) - 1)
            tokens = source.prompt_tokens + source.completion_tokens
            prefix = placed.prefixes[source.path] = Prefix(tokens, parent or placed.prompt, {writer})
        placed.allowance += SPILL_SHARE * prefix.tokens
        return prefix

    def place(self, run: Hashable, prefix: Prefix | None, reach: Reach) -> Replica | None:
        """A replica with room, which the caller must give the task to."""
        placed = self.runs.get(run) or self.runs.setdefault(run, _Placed())
        return self._continuation(placed, prefix, reach) if prefix else self._sample(placed, reach)

    def quickest(self, *, apart: bool = False) -> Replica | None:
        """The replica with room that has the least load for its pace. With `apart`, one that runs no suspect."""
        return _quickest([each for each in self._replicas if self._has_room(each) and not (apart and each.suspected)])

    def forget(self, run: Hashable) -> None:
        if (placed := self.runs.pop(run, None)) and placed.home:
            placed.home.runs -= 1

    def _sample(self, placed: _Placed, reach: Reach) -> Replica | None:
        home = placed.home
        if home and self._has_room(home):
            return home
        settled = home and _worth_waiting_for(home) and reach < Reach.MOVE
        if (settled and reach == Reach.STAY) or not (replica := self.quickest()):
            return None
        placed.prompt.holders.add(replica)
        if not settled:
            if home:
                home.runs -= 1
            placed.home = replica
            replica.runs += 1
        return replica

    def _continuation(self, placed: _Placed, prefix: Prefix, reach: Reach) -> Replica | None:
        if holders := [each for each in prefix.holders if self._has_room(each)]:
            return _quickest(holders)
        bound = reach < Reach.MOVE and any(map(_worth_waiting_for, prefix.holders))
        if bound and reach == Reach.STAY:
            return None
        costs = {each: prefix.missing(each) for each in self._replicas if self._has_room(each)}
        least = min(costs.values(), default=0)
        if bound and least > placed.allowance:
            return None
        if replica := _quickest([each for each, cost in costs.items() if cost == least]):
            placed.allowance -= least
            node: Prefix | None = prefix
            while node and replica not in node.holders:  # so its siblings follow at no cost
                node.holders.add(replica)
                node = node.parent
        return replica

    def _has_room(self, replica: Replica) -> bool:
        # With no healthy replica to wait for, one task at a time would only drag out the failures.
        return replica.open and not (replica.probed and self.any_healthy())


def _worth_waiting_for(replica: Replica) -> bool:
    return replica.usable and not replica.probed


def _quickest(free: list[Replica]) -> Replica | None:
    if len(free) < 2:
        return free[0] if free else None
    recent = asyncio.get_running_loop().time() - STALE
    paces = [each.seconds / each.tokens if each.tokens and (each.busy or each.timed > recent) else 0 for each in free]
    best = min(filter(None, paces), default=1.0)
    # Runs count besides tasks, since a search between two steps has no task in flight.
    costs = [
        (each.busy + each.runs + 1) / each.worker.capacity * (pace / best if pace > SLOW * best else 1)
        for each, pace in zip(free, paces, strict=True)
    ]
    return free[costs.index(min(costs))]
