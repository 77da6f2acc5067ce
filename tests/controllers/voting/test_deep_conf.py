import asyncio
import math
import random
from collections import Counter

import numpy as np
import pytest

from scaffolding import Budget, Candidate, Capabilities, ConfigError, Delta, Sampling, Worker, WorkerError
from scaffolding.controllers import DeepConf, MajorityVote, OnlineDeepConf

from tests.controllers.sweeps import seeds
from tests.support.scripts import run, spans


class Traces(Worker):
    """Branch k gives or raises the k-th (answer, confidences): token by token, or in random chunks and times."""

    capabilities = Capabilities(generate=True, continuation=True, sampling=frozenset(Sampling.model_fields))
    capacity = 64

    def __init__(self, *traces, rng=None, depth=0):
        self.traces, self.rng, self.depth = traces, rng, depth

    async def generate(self, task, emit):
        assert task.sampling.confidence
        trace = self.traces[task.path[self.depth]]
        if isinstance(trace, Exception):
            raise trace
        answer, left = trace
        while True:
            for _ in range(self.rng.randrange(8) if self.rng else 3):
                await asyncio.sleep(0)
            size = self.rng.choice([1, 2, 5, 100]) if self.rng else 1
            chunk, left = left[:size], left[size:]
            if not left:
                text = rf"\boxed{{{answer}}}" if answer else "No idea."
                return Delta(text=text, confidences=chunk, completion_tokens=len(chunk))
            emit(Delta(text="so ", confidences=chunk, completion_tokens=len(chunk)))


def scores(result):
    return [each.score for each in result.candidates]


@pytest.mark.parametrize(("measure", "expected"), [("lowest", 2), ("bottom", 3.5), ("tail", 9), ("mean", 168 / 22)])
async def test_each_measure(measure, expected):
    # Of 21 groups, the bottom tenth is two: (1, 3) and (9, 1).
    tokens = [8] * 9 + [9, 1, 3, 9] + [8] * 7 + [7, 11]
    result = await run(DeepConf(n=2, window=2, measure=measure), Traces((1, tokens), (1, [4])))
    assert scores(result) == [pytest.approx(expected), 4]  # a trace shorter than the window is one group


@pytest.mark.parametrize(("keep", "winner"), [(1, "1"), (0.5, "2"), (0.1, "3")])
async def test_the_kept_share_votes_by_confidence(keep, winner):
    # All: 1 weighs 12 against 11. From the median, 4.5, up: 2 weighs 11 against 7. From 6.5 up: only 3 is left.
    traces = [(1, [4]), (1, [4]), (1, [4]), (2, [5]), (2, [6]), (3, [7]), (None, [50]), (4, [9, math.nan])]
    result = await run(DeepConf(n=8, keep=keep), Traces(*traces))
    assert (result.answer, len(result.candidates)) == (winner, 8)


async def test_a_trace_exactly_at_the_percentile_is_kept():
    # The 30th percentile of 1..11 is 4. With it, answer 1 weighs 4 + 5 + 6; without it, 11, and answer 2 weighs 7 + 8.
    answers = [9, 9, 9, 1, 1, 1, 2, 2, 3, 4, 5]
    result = await run(DeepConf(n=11, keep=0.7), Traces(*[(answer, [at + 1]) for at, answer in enumerate(answers)]))
    assert result.answer == "1"


async def test_a_trace_is_pruned_when_a_full_window_falls_below_the_threshold():
    worker = Traces(
        (1, [2, 2, 9]),
        (2, [6, 6]),  # the threshold is the median of the warm-up: 4
        (1, [9, 5, 2] + [9] * 500),  # killed at 3.5
        (3, [1, 7, 7]),  # a low first token is not a full window, and 4 is not below the threshold
        (1, [3]),  # too short to kill, and too low to vote
        (3, [5, 5]),
    )
    result = await run(OnlineDeepConf(n=6, warmup=2, keep=0.5, window=2, consensus=None), worker)
    assert (result.answer, scores(result)) == ("3", [2, 6, 3.5, 4, 3, 5])  # 4 + 5 against 6
    assert [each.finish_reason for each in result.candidates] == ["end", "end", "pruned", "end", "end", "end"]
    killed = spans(result, "generate")[2]
    assert killed.status == "cancelled" and killed.completion_tokens < 10


async def test_consensus_stops_after_the_warm_up_or_a_later_trace():
    result = await run(OnlineDeepConf(warmup=2), Traces((1, [1]), (1, [1])))
    assert result.usage.samples == 2
    worker = Traces((1, [1]), (2, [1]), *[(2, [2])] * 30)  # 2 holds 1/2, 3/4, 5/6, then 7/8
    result = await run(OnlineDeepConf(n=32, warmup=2, consensus=0.85), worker)
    assert (result.answer, len(result.candidates)) == ("2", 5)


def sequential(traces, warmup=4, window=3):
    lowest = [min(np.mean(c[at : at + window]) for at in range(max(1, len(c) - window + 1))) for _, c in traces]
    threshold, weights, pruned = np.percentile(lowest[:warmup], 25), Counter(), []
    for at, ((answer, tokens), score) in enumerate(zip(traces, lowest, strict=True)):
        pruned.append(at >= warmup and len(tokens) >= window and score < threshold)
        if answer and score >= threshold:
            weights[str(answer)] += score
        if at >= warmup - 1 and weights and max(weights.values()) >= 0.8 * weights.total():
            break
    return weights.most_common(1)[0][0], pruned


@pytest.mark.parametrize("seed", seeds(30))
async def test_online_decisions_depend_on_neither_timing_nor_chunking(seed):
    rng = random.Random(seed)
    answers = rng.choices([1, 2, None], [5, 3, 1], k=16)
    traces = [(answer, [rng.uniform(1, 9) for _ in range(rng.randint(1, 12))]) for answer in answers]
    method = OnlineDeepConf(n=16, warmup=4, keep=0.75, window=3, consensus=0.8)
    results = [await run(method, Traces(*traces, rng=rng)) for _ in range(3)]
    for result in results:
        assert (result.answer, [each.finish_reason == "pruned" for each in result.candidates]) == sequential(traces)
        assert [(each.answer, each.score) for each in result.candidates] == [
            (each.answer, each.score) for each in results[0].candidates
        ]


BOTH = pytest.mark.parametrize(
    "method", [DeepConf(n=4, keep=1), OnlineDeepConf(n=4, warmup=2, keep=1)], ids=["offline", "online"]
)


@BOTH
async def test_failures_are_skipped_and_a_tie_goes_to_the_first(method):
    result = await run(method, Traces((1, [2]), (2, [2]), WorkerError("a"), WorkerError("b")))
    assert (result.answer, len(result.candidates), len(result.errors)) == ("1", 2, 2)


@BOTH
async def test_a_budget_gives_the_best_so_far(method):
    worker = Traces((1, [2]), (2, [3]), (1, [9]), (1, [9]))
    result = await run(method, worker, sampling=Sampling(max_tokens=1), budget=Budget(tokens=2))
    assert (result.answer, result.stop_reason) == ("2", "budget")


@BOTH
async def test_a_trace_without_a_finite_confidence_never_wins(method):
    result = await run(method, Traces((1, [math.nan]), (None, [1]), (2, [math.inf]), (3, [])))
    assert (result.answer, result.score) == (None, 1)
    with pytest.raises(WorkerError, match="finite confidence"):
        await run(method, Traces(*[(1, [math.nan])] * 4))


@BOTH
async def test_it_nests_in_a_vote_and_rates_only_what_it_adds(method):
    start = Candidate(prompt="Q?", text="Well, ", confidences=(0.5,), tokens=1)
    worker = Traces((1, [2]), (2, [3]), (1, [2]), (2, [4]), depth=1)
    result = await run(MajorityVote(method, n=2), worker, prompt=start)
    assert (result.text, scores(result.candidates[1])) == (r"Well, \boxed{2}", [2, 3, 2, 4])


async def test_an_inner_controller_must_keep_the_confidences():
    async def handmade(ctx, prompt):
        return Candidate(prompt=prompt, text="4")

    with pytest.raises(ConfigError, match="without confidences"):
        await run(DeepConf(handmade, n=2), Traces())


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: DeepConf(keep=90), "keep must be a share"),
        (lambda: DeepConf(measure="min"), "lowest, bottom, tail, mean"),
        (lambda: OnlineDeepConf(n=8), "lower warmup"),
        (lambda: OnlineDeepConf(consensus=0), "consensus"),
    ],
)
def test_bad_arguments_are_named(build, cause):
    with pytest.raises(ConfigError, match=cause):
        build()
