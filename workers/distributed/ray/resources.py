"""How many replicas to ask a cluster for, and what each needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_USUAL_CPUS = range(8, 0, -1)  # for a replica without a GPU; decoding gains little from more threads
_SLIVERS = [2.0**-power for power in range(1, 8)]
_SLACK = 1e-9  # so that ten tenths fit in one


class Node(NamedTuple):
    cpus: float
    gpus: float

    def __str__(self) -> str:
        return f"{self.cpus:g} CPU, {self.gpus:g} GPU"


@dataclass(frozen=True)
class Demand:
    replicas: int
    cpus: float  # of one replica, like `gpus`
    gpus: float

    def room(self, nodes: Sequence[Node]) -> int:
        """How many such replicas the nodes hold when nothing else runs."""
        return sum(
            math.floor(min(node.cpus / self.cpus, node.gpus / self.gpus if self.gpus else math.inf) + _SLACK)
            for node in nodes
        )

    def __str__(self) -> str:
        return f"{self.replicas} x ({Node(self.cpus, self.gpus)})"


def plan(
    nodes: Sequence[Node], replicas: int | None, cpus: float | None, gpus: float | None, *, sharers: int, fixed: bool
) -> Demand:
    """Fill in what the user left open, taking one of `sharers` equal parts of the cluster.

    On a `fixed` cluster, which cannot grow, replicas get fractions of a CPU rather than no place.
    """
    if gpus is None:
        gpus = 1 if any(node.gpus for node in nodes) else 0
    if replicas is None:
        replicas = max(1, Demand(1, cpus or (_SLIVERS[-1] if fixed else 1), gpus).room(nodes) // sharers) if gpus else 1
    if cpus is None:
        choices = [*([1] if gpus else _USUAL_CPUS), *(_SLIVERS if fixed else [])]
        cpu_only = [Node(node.cpus, 0) for node in nodes]
        cpus = next((each for each in choices if Demand(1, each, 0).room(cpu_only) >= replicas * sharers), 1)
    return Demand(replicas, cpus, gpus)


def total(nodes: Sequence[Node]) -> Node:
    return Node(sum(node.cpus for node in nodes), sum(node.gpus for node in nodes))
