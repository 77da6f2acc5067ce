"""Lays out the chart of accuracy against cost. All coordinates are in the units of its SVG view box."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from scaffolding.apps.evaluation.report.format import amount
from scaffolding.apps.evaluation.summary import Summary

LEFT, RIGHT, TOP, BOTTOM = 44, 388, 14, 234  # These are the plot's edges in a view box of 400 by 280.
_MARGIN = 24  # This is the gap between the outermost points and the plot's sides.
_LABEL_SPACING = 21  # Overlapping labels move sideways in steps of this size.


@dataclass(frozen=True)
class Point:
    summary: Summary
    cost: float
    x: float
    y: float
    low: float  # `low` and `high` are the y coordinates of the confidence interval's ends.
    high: float
    label_x: float  # This differs from `x` if another label is in the way.


@dataclass(frozen=True)
class Chart:
    unit: str
    logarithmic: bool
    points: list[Point]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart(unit: str, summaries: Sequence[Summary], totals: Sequence[float]) -> Chart | None:
    """Lay out accuracy against the mean cost of a question, in `unit`. Return None if nothing was graded."""
    shown = [(each, each.mean(total) or 0.0) for each, total in zip(summaries, totals, strict=True) if each.graded]
    if not shown:
        return None
    least, most = min(cost for _, cost in shown), max(cost for _, cost in shown)
    logarithmic = least > 0 and most > 10 * least
    x_ticks = _log_ticks(least, most) if logarithmic else _ticks(0, most or 1)
    y_ticks = _ticks(min(each.interval[0] for each, _ in shown), max(each.interval[1] for each, _ in shown))

    def x(cost: float) -> float:
        first, last, value = map(math.log if logarithmic else float, (x_ticks[0], x_ticks[-1], cost))
        return round(LEFT + _MARGIN + (RIGHT - LEFT - 2 * _MARGIN) * (value - first) / (last - first), 1)

    def y(share: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (share - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    points: list[Point] = []
    for summary, cost in shown:
        at_x, at_y = x(cost), y(summary.accuracy or 0.0)
        places = [at_x + side * step * _LABEL_SPACING for step in range(len(shown)) for side in (1, -1)]
        free = (
            place
            for place in places
            if LEFT + 10 <= place <= RIGHT and all(math.dist((place, at_y), (p.label_x, p.y)) > 20 for p in points)
        )
        low, high = summary.interval
        points.append(Point(summary, cost, at_x, at_y, y(low), y(high), next(free, at_x)))
    return Chart(
        unit,
        logarithmic,
        points,
        [(x(tick), _short(tick)) for tick in x_ticks],
        [(y(tick), f"{amount(100 * tick)}%") for tick in y_ticks],
    )


def _short(value: float) -> str:
    return f"{amount(value / 1e6)}M" if value >= 1e6 else f"{amount(value / 1e3)}k" if value >= 1e3 else amount(value)


def _ticks(least: float, most: float) -> list[float]:
    """Return at most seven evenly spaced round numbers that enclose the range."""
    power = 10.0 ** math.floor(math.log10((most - least) / 5))
    step = next(step for times in (1, 2, 5, 10, 20) if (most - least) / (step := times * power) <= 5)
    return [step * count for count in range(math.floor(least / step + 1e-9), math.ceil(most / step - 1e-9) + 1)]


def _log_ticks(least: float, most: float) -> list[float]:
    powers = range(math.floor(math.log10(least)) - 1, math.ceil(math.log10(most)) + 2)
    ticks = [times * 10.0**power for power in powers for times in ((1, 3) if most < 100 * least else (1,))]
    first, last = max(tick for tick in ticks if tick <= least), min(tick for tick in ticks if tick >= most)
    return [tick for tick in ticks if first <= tick <= last]
