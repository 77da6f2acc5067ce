"""The voting methods on SmolLM2-135M, each against its definition applied to the samples that it read."""

import math
from collections import Counter

import numpy as np
import pytest

from scaffolding import Candidate, Sampling
from scaffolding.controllers import MajorityVote
from scaffolding.controllers.voting.adaptive_vote import AdaptiveVote
from scaffolding.controllers.voting.deep_conf import DeepConf
from scaffolding.controllers.voting.early_stopping_vote import EarlyStoppingVote
from scaffolding.controllers.voting.online_deep_conf import OnlineDeepConf
from scaffolding.controllers.voting.weighted_vote import WeightedVote

from tests.support.scripts import run
from tests.support.smol import worker_fixture  # noqa: F401


class FirstWord:
    def extract(self, text):
        return next(iter(text.split()), None)

    def equivalent(self, a, b):
        return a == b


async def story(method, worker):
    sampling = Sampling(temperature=1, max_tokens=12, ignore_eos=True)
    return await run(method, worker, prompt="Begin a story.", sampling=sampling, kind=FirstWord())


def heaviest(candidates, weight):
    totals = Counter()
    for each in candidates:
        totals[each.answer] += weight(each)
    return totals.most_common(1)[0][0]


def lowest_group(candidate):
    return np.convolve(candidate.confidences, np.ones(4) / 4, "valid").min()


async def test_weighted_vote(worker):
    result = await story(WeightedVote(n=6), worker)
    assert result.answer == heaviest(result.candidates, lambda each: math.exp(np.mean(each.logprobs)))


@pytest.mark.parametrize("method", [AdaptiveVote(n=16), EarlyStoppingVote(n=16, window=4)], ids=["adaptive", "esc"])
async def test_an_easy_question_stops_early_on_a_plain_vote_s_samples(worker, method):
    start = Candidate(prompt="What is 2 + 2?", text="2 + 2 =")

    class Sum(FirstWord):
        def extract(self, text):
            return text.removeprefix(start.text).strip()[:1]

    options = {"prompt": start, "sampling": Sampling(temperature=0.3, max_tokens=6), "kind": Sum()}
    result, plain = await run(method, worker, **options), await run(MajorityVote(n=4), worker, **options)
    assert (result.answer, result.usage.samples) == ("4", 4)
    assert [each.token_ids for each in result.candidates] == [each.token_ids for each in plain.candidates]


async def test_offline_deepconf(worker):
    result = await story(DeepConf(n=6, keep=0.5, window=4), worker)
    expected = [lowest_group(each) for each in result.candidates]
    assert [each.score for each in result.candidates] == pytest.approx(expected)
    kept = sorted(result.candidates, key=lowest_group)[3:]
    assert result.answer == heaviest(kept, lowest_group)


async def test_online_deepconf_prunes_the_traces_that_would_have_scored_low(worker):
    result = await story(OnlineDeepConf(n=8, warmup=3, keep=0.25, window=4, consensus=None), worker)
    whole = (await story(OnlineDeepConf(n=8, warmup=8, window=4), worker)).candidates  # the same seeds, unpruned
    bar = np.percentile([lowest_group(each) for each in whole[:3]], 75)
    low = [at >= 3 and lowest_group(each) < bar for at, each in enumerate(whole)]
    assert any(low)
    assert [each.finish_reason == "pruned" for each in result.candidates] == low
    assert result.answer == heaviest([each for each in whole if lowest_group(each) >= bar], lowest_group)
