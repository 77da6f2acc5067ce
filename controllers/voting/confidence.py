"""DeepConf's arithmetic: a trace's confidence from its tokens' confidences, and the threshold for keeping a trace.

As in the paper, a "trace" here is one sampled answer, and a "group" is a window of consecutive tokens.
"""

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


class SlidingMean:
    """The mean over a window that slides by one token. Results are bit-identical however the input is chunked."""

    def __init__(self, window: int) -> None:
        self._window = window
        self._recent: deque[float] = deque()
        self._total = 0.0

    def feed(self, confidences: Iterable[float]) -> Iterator[float]:
        """Yield the mean of each full window that ends at one of these tokens."""
        recent, window = self._recent, self._window
        for confidence in confidences:
            recent.append(confidence)
            self._total += confidence - (recent.popleft() if len(recent) > window else 0.0)
            if len(recent) == window:
                yield self._total / window


def with_confidence_score(trace: Candidate, start: Prompt | Candidate, measure: Measure, window: int) -> Candidate:
    """Set `trace`'s score to the confidence of the tokens that it added to `start`.

    The score is NaN if it added no token, or if a token's confidence is not finite.
    """
    if (tokens := trace.confidences) is None:
        raise ConfigError("DeepConf got a candidate without confidences: its controller must return generated text.")
    if isinstance(start, Candidate) and start.confidences == tokens[: len(start.confidences or ())]:
        tokens = tokens[len(start.confidences) :]
    if not tokens or not all(map(math.isfinite, tokens)):
        score = math.nan
    elif measure == "mean" or len(tokens) < window:  # A trace shorter than the window is a single group.
        score = fmean(tokens)
    elif measure == "tail":
        score = fmean(tokens[-window:])
    else:
        means = list(SlidingMean(window).feed(tokens))
        score = fmean(heapq.nsmallest(1 if measure == "lowest" else max(1, len(means) // 10), means))
    return trace.model_copy(update={"score": score})


def confidence_of(trace: Candidate) -> float:
    return math.nan if trace.score is None else trace.score


def keep_threshold(traces: Iterable[Candidate], keep: float) -> float:
    """The confidence that the top share `keep` of the traces reach, as a linearly interpolated percentile."""
    scores = sorted(score for score in map(confidence_of, traces) if not math.isnan(score))
    if not scores:
        raise WorkerError("No trace has a finite confidence, so none can win: check the model's output.")
    # Without rounding, float error in (1 - 0.7) * 10 would put the threshold just above a score that it should keep.
    position = round((1 - keep) * (len(scores) - 1), 9)
    low, high = scores[math.floor(position)], scores[math.ceil(position)]
    return low + (high - low) * (position % 1)
