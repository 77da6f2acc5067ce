"""Chooses how many replicas to request from a cluster, and the CPUs and GPUs of each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

# The CPU counts to try for a replica without a GPU. Decoding gains little from more than 8 threads.
_CPU_COUNTS = range(8, 0, -1)
_CPU_FRACTIONS = [2.0**-power for power in range(1, 8)]
_EPSILON = 1e-9  # This absorbs rounding, so that ten replicas of 0.1 GPU fit on one GPU.


class Resources(NamedTuple):
    """The CPUs and GPUs of a node, or a sum of them."""

    cpus: float
    gpus: float

    def __str__(self) -> str:
        return f"{self.cpus:g} CPU, {self.gpus:g} GPU"


@dataclass(frozen=True)
class ResourceDemand:
    replicas: int
    cpus: float  # `cpus` and `gpus` are for one replica.
    gpus: float

    def max_replicas(self, nodes: Sequence[Resources]) -> int:
        """How many replicas of this size fit on `nodes` when nothing else runs there."""
        return sum(
            math.floor(min(node.cpus / self.cpus, node.gpus / self.gpus if self.gpus else math.inf) + _EPSILON)
            for node in nodes
        )

    def __str__(self) -> str:
        return f"{self.replicas} x ({Resources(self.cpus, self.gpus)})"


def plan_resources(
    nodes: Sequence[Resources],
    replicas: int | None,
    cpus: float | None,
    gpus: float | None,
    *,
    sharers: int,
    fixed: bool,
) -> ResourceDemand:
    """Choose the values that the user left as None, so that each of `sharers` workers gets an equal part of the
    cluster.

    On a `fixed` cluster, which cannot grow, replicas get fractions of a CPU if whole CPUs would not fit.
    """
    if gpus is None:
        gpus = 1 if any(node.gpus for node in nodes) else 0
    if replicas is None:
        replicas = (
            max(1, ResourceDemand(1, cpus or (_CPU_FRACTIONS[-1] if fixed else 1), gpus).max_replicas(nodes) // sharers)
            if gpus
            else 1
        )
    if cpus is None:
        choices = [*([1] if gpus else _CPU_COUNTS), *(_CPU_FRACTIONS if fixed else [])]
        cpu_only = [Resources(node.cpus, 0) for node in nodes]
        cpus = next(
            (each for each in choices if ResourceDemand(1, each, 0).max_replicas(cpu_only) >= replicas * sharers), 1
        )
    return ResourceDemand(replicas, cpus, gpus)


def total(nodes: Sequence[Resources]) -> Resources:
    return Resources(sum(node.cpus for node in nodes), sum(node.gpus for node in nodes))
