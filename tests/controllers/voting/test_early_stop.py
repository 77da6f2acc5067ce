"""The two votes that launch ahead of a sequential rule."""

import asyncio
import random
from collections import Counter

import pytest
from scipy.stats import beta

from scaffolding import Budget, BudgetExceeded, Candidate, ConfigError, Sampling, WorkerError
from scaffolding.controllers import AdaptiveVote, EarlyStoppingVote, MajorityVote
from scaffolding.testing import ScriptedWorker

from tests.controllers.sweeps import seeds
from tests.support.scripts import by_branch, forever, run, spans

BOTH = pytest.mark.parametrize("vote", [AdaptiveVote(n=8), EarlyStoppingVote(n=8, window=4)], ids=["adaptive", "esc"])


def texts(result):
    return "".join(each.text for each in result.candidates)


@pytest.mark.parametrize(("u", "v"), [(4, 0), (6, 1), (8, 2), (9, 3), (11, 4)])
async def test_the_beta_rule_first_stops_at_the_published_counts(u, v):
    needed = "12" * v + "1" * (u - v)
    result = await run(AdaptiveVote(), by_branch(*needed.ljust(64, "2")))
    assert (result.answer, texts(result)) == ("1", needed)


async def test_a_higher_threshold_needs_more():
    result = await run(AdaptiveVote(threshold=0.99), ScriptedWorker("1"))
    assert len(result.candidates) == result.usage.samples == 6  # 1 - 2**-7 is the first above 0.99


async def test_a_unanimous_window_overrules_the_earlier_ones():
    result = await run(EarlyStoppingVote(n=15, window=3), by_branch(*"112" + "211" + "1?1" + "333" + "111"))
    assert (result.answer, texts(result)) == ("3", "1122111?1333")


async def test_windows_are_disjoint_and_whole():
    result = await run(EarlyStoppingVote(n=8, window=3), by_branch(*"122" + "211" + "22"))
    assert (result.answer, result.usage.samples) == ("1", 6)  # three each, and 1 was launched first


@BOTH
async def test_equivalent_answers_agree(vote):
    result = await run(vote, by_branch("0.5", "1/2", r"\frac{1}{2}", "0.50", *"7777"))
    assert (result.answer, len(result.candidates)) == ("0.5", 4)


def mode(samples):
    counts = Counter(value for value in samples if value is not None)
    return counts.most_common(1)[0][0] if counts else None


def sequential_beta(samples):
    for read in range(1, len(samples) + 1):
        counts = Counter(value for value in samples[:read] if value is not None)
        u, v, *_ = [*sorted(counts.values(), reverse=True), 0, 0]
        if beta.sf(0.5, u + 1, v + 1) >= 0.95:
            break
    return mode(samples[:read]), read


def sequential_esc(samples):
    for end in range(3, len(samples) + 1, 3):
        if samples[end - 1] is not None and samples[end - 3 : end] == [samples[end - 1]] * 3:
            return samples[end - 1], end
    return mode(samples), len(samples)


@pytest.mark.parametrize("seed", seeds(40))
@pytest.mark.parametrize(
    ("vote", "rule"),
    [(AdaptiveVote(n=24), sequential_beta), (EarlyStoppingVote(n=24, window=3), sequential_esc)],
    ids=["adaptive", "esc"],
)
async def test_decisions_equal_the_sequential_rule_under_any_timing(vote, rule, seed):
    rng = random.Random(seed)
    drawn = rng.choices([1, 2, 3, None, "fault"], [rng.uniform(1, 20), 3, 1, 1, 1], k=24)
    said = [
        "so " * at + (f"{value}{rng.choice(['', '.0'])}" if value else "No idea.") for at, value in enumerate(drawn)
    ]
    replies = [WorkerError("lost") if "fault" in text else text for text in said]
    answer, read = rule([value for value in drawn if value != "fault"])

    async def script(task):
        for _ in range(rng.randrange(60)):
            await asyncio.sleep(0)
        return replies[task.path[0]]

    for capacity in (1, 3, 64):
        worker, before = ScriptedWorker(script, capacity=capacity), asyncio.all_tasks()
        result = await run(vote, worker)
        assert float(result.answer) == answer
        assert [each.text for each in result.candidates] == [each for each in replies if isinstance(each, str)][:read]
        assert (worker.in_flight, asyncio.all_tasks()) == (0, before)


@BOTH
async def test_samples_have_the_places_and_seeds_of_a_plain_vote(vote):
    ours, plain = (ScriptedWorker(lambda task: str(task.seed)) for _ in range(2))
    await run(vote, ours)
    await run(MajorityVote(n=8), plain)
    assert [(task.path, task.seed) for task in ours.tasks] == [(task.path, task.seed) for task in plain.tasks]


@BOTH
async def test_agreement_launches_nothing_extra(vote):
    assert (await run(vote, by_branch(*"11111111"))).usage.samples == 4


async def test_dissent_launches_ahead_and_the_decision_cancels_the_rest():
    result = await run(AdaptiveVote(), by_branch(*"1112111", *[forever] * 57))
    assert texts(result) == "1112111"
    assert [span.status for span in spans(result, "generate")] == ["ok"] * 7 + ["cancelled"]


@BOTH
async def test_a_straggler_holds_up_no_launch_and_a_deadline_keeps_what_came_after_it(vote):
    result = await run(vote, by_branch(forever, *"12", forever, *"22", forever, forever), budget=Budget(seconds=1))
    assert (result.answer, texts(result), result.stop_reason) == ("2", "1222", "budget")


@BOTH
async def test_a_token_budget_gives_the_best_so_far(vote):
    result = await run(vote, by_branch(*"12211111"), sampling=Sampling(max_tokens=1), budget=Budget(tokens=3))
    assert (result.answer, texts(result), result.stop_reason) == ("2", "122", "budget")


@BOTH
async def test_with_no_sample_left_the_cause_is_raised(vote):
    with pytest.raises(WorkerError, match="lost"):
        await run(vote, by_branch(forever, *[WorkerError("lost")] * 7), budget=Budget(seconds=0.3))
    with pytest.raises(BudgetExceeded):
        await run(vote, ScriptedWorker(forever), budget=Budget(seconds=0.01))


@BOTH
async def test_with_no_votes_there_is_no_answer(vote):
    result = await run(vote, ScriptedWorker("No idea."))
    assert (result.answer, len(result.candidates)) == (None, 8)


@BOTH
async def test_a_bug_does_not_wait_for_earlier_samples(vote):
    worker = by_branch(forever, KeyError("bug"), forever, forever)
    with pytest.raises(KeyError):
        await run(vote, worker)
    assert worker.in_flight == 0


@BOTH
async def test_a_mistake_ends_the_run_when_its_sample_is_read(vote):
    worker = by_branch("4", ConfigError("mistake"), *[forever] * 62)
    with pytest.raises(ConfigError, match="mistake"):
        await run(vote, worker)
    assert worker.in_flight == 0


@BOTH
async def test_it_continues_a_candidate_and_nests_in_a_vote(vote):
    worker = ScriptedWorker(lambda task: "455"[task.path[0]])
    result = await run(MajorityVote(vote, n=3), worker, prompt=Candidate(prompt="Q?", text="It is "))
    assert (result.text, [len(each.candidates) for each in result.candidates]) == ("It is 5", [4, 4, 4])


async def test_each_pair_of_answers_is_compared_once():
    compared = []

    class Exact:
        def extract(self, text):
            return text

        def equivalent(self, a, b):
            compared.append(a + b)
            return a == b

    await run(AdaptiveVote(n=12), by_branch(*"abc" * 4), kind=Exact())
    assert compared == ["ab", "ac", "bc"]


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: AdaptiveVote(64), "n=64"),
        (lambda: AdaptiveVote(threshold=95), "threshold"),
        (lambda: AdaptiveVote(threshold=float("nan")), "threshold"),
        (lambda: EarlyStoppingVote(window=0), "window"),
        (lambda: EarlyStoppingVote(n=4), "lower window"),
    ],
)
def test_bad_arguments_are_named(build, cause):
    with pytest.raises(ConfigError, match=cause):
        build()
