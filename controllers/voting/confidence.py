"""DeepConf's arithmetic: from the confidences of tokens to that of a trace, and the bar that a trace must reach."""

import heapq
import math
from collections import deque
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import Literal, TypeAlias

from scaffolding.errors import ConfigError, WorkerError
from scaffolding.types.candidate import Candidate
from scaffolding.types.prompt import Prompt

Measure: TypeAlias = Literal["lowest", "bottom", "tail", "mean"]


class Groups:
    """Mean confidences over a window that slides by one token. The same to the last bit however tokens are chunked."""

    def __init__(self, window: int) -> None:
        self._window = window
        self._recent: deque[float] = deque()
        self._total = 0.0

    def feed(self, confidences: Iterable[float]) -> Iterator[float]:
        """The mean of each full window that ends at one of these tokens."""
        recent, window = self._recent, self._window
        for confidence in confidences:
            recent.append(confidence)
            self._total += confidence - (recent.popleft() if len(recent) > window else 0.0)
            if len(recent) == window:
                yield self._total / window


def rated(trace: Candidate, start: Prompt | Candidate, measure: Measure, window: int) -> Candidate:
    """`trace` with the confidence of what it added to `start` as its score: NaN if that is empty or not finite."""
    if (tokens := trace.confidences) is None:
        raise ConfigError("DeepConf got a candidate without confidences: its controller must return generated text.")
    if isinstance(start, Candidate) and start.confidences == tokens[: len(start.confidences or ())]:
        tokens = tokens[len(start.confidences) :]
    if not tokens or not all(map(math.isfinite, tokens)):
        score = math.nan
    elif measure == "mean" or len(tokens) < window:  # a short trace is one group
        score = fmean(tokens)
    elif measure == "tail":
        score = fmean(tokens[-window:])
    else:
        groups = list(Groups(window).feed(tokens))
        score = fmean(heapq.nsmallest(1 if measure == "lowest" else max(1, len(groups) // 10), groups))
    return trace.model_copy(update={"score": score})


def confidence_of(trace: Candidate) -> float:
    return math.nan if trace.score is None else trace.score


def bar(traces: Iterable[Candidate], keep: float) -> float:
    """The percentile of the traces' confidences, interpolated linearly, that the share `keep` of them reach."""
    scores = sorted(score for score in map(confidence_of, traces) if not math.isnan(score))
    if not scores:
        raise WorkerError("No trace has a finite confidence, so none can win: check the model's output.")
    position = round((1 - keep) * (len(scores) - 1), 9)  # or 0.3 * 10 would land just past the score it should keep
    low, high = scores[math.floor(position)], scores[math.ceil(position)]
    return low + (high - low) * (position % 1)
