"""Confidence intervals at 95%, significance tests and pass@k, from counts of correct answers."""

from math import comb, sqrt
from statistics import NormalDist

_Z = NormalDist().inv_cdf(0.975)


def wilson(right: int, total: int) -> tuple[float, float]:
    """Return the Wilson score interval of a proportion (Wilson, 1927)."""
    centre = (right + _Z**2 / 2) / (total + _Z**2)
    half = _Z * sqrt(right * (total - right) / total + _Z**2 / 4) / (total + _Z**2)
    return (centre - half if right else 0.0), (centre + half if right < total else 1.0)


def paired_interval(wins: int, losses: int, total: int) -> tuple[float, float]:
    """Return the interval of `(wins - losses) / total`, a paired difference in accuracy (Bonett and Price, 2012).

    One pseudo-count each for wins and losses keeps the interval from collapsing when two methods seldom differ.
    """
    win, loss = (wins + 1) / (total + 2), (losses + 1) / (total + 2)
    half = _Z * sqrt((win + loss - (win - loss) ** 2) / (total + 2))
    return max(-1.0, win - loss - half), min(1.0, win - loss + half)


def mcnemar(wins: int, losses: int) -> float:
    """Return the exact two-sided p-value of McNemar's test, on the questions where two methods disagree."""
    tosses = wins + losses
    ways, tail = 1, 0
    for heads in range(min(wins, losses) + 1):
        tail += ways
        ways = ways * (tosses - heads) // (heads + 1)
    return min(1.0, 2 * tail / (1 << tosses))


def pass_at(k: int, right: int, samples: int) -> float:
    """Return the unbiased estimate of pass@k, given `right` correct ones among `samples` (Chen et al., 2021)."""
    return 1 - comb(samples - right, k) / comb(samples, k)
