"""Each search against values worked out from its definition. Steps end with "|"."""

import asyncio
import math
from collections import Counter
from random import Random

import pytest
from scipy import stats

from scaffolding import Budget, Candidate, ConfigError, Prompt, Sampling, Scaffold, WorkerError
from scaffolding.controllers import ABMCTS, DVTS, MCTS, ParticleFilter, Rebase
from scaffolding.controllers.search import ab_mcts
from scaffolding.testing import ScriptedWorker

from tests.support import until
from tests.support.scripts import forever, run


def tree(steps):
    """`steps` maps a path to its continuations, which its samples take in turn."""
    asked = Counter()

    def script(task):
        asked[task.prefix] += 1
        return steps[task.prefix][(asked[task.prefix] - 1) % len(steps[task.prefix])]

    return ScriptedWorker(script)


def table(scores):
    async def reward(path):
        return scores[path.text]

    return reward


def prefixes(worker):
    return [task.prefix for task in worker.tasks]


async def test_dvts_follows_each_subtrees_best_step_and_weighs_their_last_rounds():
    worker = tree({"": ["a|", "b|", "d|", "e|"], "a|": ["so 1", "so 1|"], "e|": [r"\boxed{2}|more", "so 2"]})
    scores = {"a|": 0.9, "b|": 0.8, "d|": 0.1, "e|": 0.2}
    scores |= {"a|so 1": 0.6, "a|so 1|": 0.5, r"e|\boxed{2}|": 0.4, "e|so 2": 0.3}
    result = await run(DVTS(n=4, branching=2, step="|"), worker, reward=table(scores))
    # A beam would have kept b. The answer 2 weighs 0.4 + 0.3 against 0.6, as the unfinished "so 1" has no vote.
    assert Counter(prefixes(worker)) == {"": 4, "a|": 2, "e|": 2}
    assert [(path.answer, path.finish_reason) for path in result.candidates] == [
        ("1", "end"),
        (None, "pruned"),
        ("2", "end"),
        ("2", "end"),
    ]
    assert (result.text, result.score) == (r"e|\boxed{2}|", 0.4)


@pytest.mark.parametrize(
    ("given", "first"), [(r"\boxed{1} Wait: ", "no|"), ("", r"in a \boxed{}|"), ("<think>", r"\boxed{1}|")]
)
async def test_dvts_goes_on_past_a_box_that_is_given_empty_or_only_a_thought(given, first):
    worker = tree({given: [first], given + first: [r"</think>\boxed{2}|"]})
    result = await run(DVTS(n=4, step="|"), worker, prompt=Candidate(prompt="Q?", text=given))
    assert (result.answer, result.usage.samples) == ("2", 8)


async def test_dvts_subtrees_do_not_wait_for_each_other():
    async def script(task):
        if task.path[0] == 0:
            await until(lambda: "a|a|" in prefixes(worker))
        return "7" if task.prefix == "a|a|" else "a|"

    worker = ScriptedWorker(script)
    assert (await run(DVTS(n=2, branching=1, step="|"), worker)).text == "a|a|7"
    assert [task.path[0] for task in worker.tasks] == [0, 1, 1, 1, 0, 0]


async def test_rebase_shares_the_width_that_is_left_by_softmax_rounding_up():
    first = ["c|", "9", "a|", "b|", "z|", "z|", "z|", "z|"]
    worker = tree({"": first, "a|": ["so 1"], "b|": ["so 2"], "c|": ["so 2"]})
    scores = {"a|": 0.9, "b|": 0.8, "c|": 0.7, "z|": 0.1, "9": 0.8, "a|so 1": 0.2, "b|so 2": 0.3, "c|so 2": 0.4}
    result = await run(Rebase(n=8, step="|"), worker, reward=table(scores))
    # 7 are left. Weights are 1, e^-0.5, e^-1 and 4 e^-4: ceil(7 / 2.048) = 4, ceil(3 * 0.607 / 1.048) = 2, then 1.
    assert prefixes(worker)[8:] == ["a|"] * 4 + ["b|"] * 2 + ["c|"]
    # The answer 2 weighs 1.0; 1 has the most votes and 9 the best score, and each weighs 0.8.
    assert (result.text, len(result.candidates)) == ("c|so 2", 8)


@pytest.mark.parametrize(
    ("scores", "balance", "width", "shares"),
    [
        ([1.0, 0.0, 0.0], 1e-6, 5, [5, 0, 0]),  # weights underflow
        ([0.5] * 3, 0.2, 4, [2, 1, 1]),
        ([0.5] * 3, 0.2, 0, [0, 0, 0]),
    ],
)
def test_rebase_shares_at_the_edges(scores, balance, width, shares):
    assert Rebase(balance=balance)._shares(scores, width) == shares


def test_rebase_gives_equal_scores_equal_shares_despite_float_error():
    for tenths in range(10):
        for count in range(2, 12):
            shares = Rebase()._shares([1.0] + [tenths / 10] * count, 1000)[1:]
            assert max(shares) - min(shares) <= 1
    assert Rebase(balance=1 / math.log(10))._shares([1.0] + [0.0] * 10, 20) == [10] + [1] * 10


async def test_particles_are_drawn_by_their_odds_finished_ones_included():
    worker = tree({"": ["a|", "b|", "7"], "a|": ["1"], "b|": ["2"]})
    scores = {"a|": 0.8, "b|": 0.5, "7": 0.75, "a|1": 0.1, "b|2": 0.9}
    result = await run(ParticleFilter(n=600, step="|"), worker, reward=table(scores))
    counts = Counter(path.text for path in result.candidates)
    # The odds are 4, 1 and 3.
    assert stats.chisquare([counts["a|1"], counts["b|2"], counts["7"]], [300, 75, 225]).pvalue > 0.01
    assert (result.text, result.usage.samples) == ("b|2", 1200 - counts["7"])


async def test_a_finished_particle_can_die_out_and_the_scores_0_and_1_have_odds():
    worker = tree({"": ["7", "a|"], "a|": ["1"]})
    result = await run(ParticleFilter(n=2, step="|"), worker, reward=table({"7": 0, "a|": 1, "a|1": 0}))
    assert [path.text for path in result.candidates] == ["a|1", "a|1"]


STEPS = {"": ["a|", "b|"], "a|": ["c|", "d|"], "b|": ["e|", "f|"], "a|c|": ["4", "5"]}
SCORES = {"a|": 0.9, "b|": 0.5, "a|c|": 0.8, "a|d|": 0.7, "b|e|": 0.1, "b|f|": 0.2, "a|c|4": 0.6, "a|c|5": 0.95}


@pytest.mark.parametrize(
    ("exploration", "expanded"),
    [
        # Third descent: a has 2.4 / 3 + c sqrt(ln 4 / 3) and b has 0.5 + c sqrt(ln 4), which are equal at c = 0.6029.
        (math.sqrt(2), ["", "a|", "b|", "a|c|"]),
        (0.61, ["", "a|", "b|", "a|c|"]),
        (0.60, ["", "a|", "a|c|", "b|"]),
        (0, ["", "a|", "a|c|", "a|c|"]),  # all its children have finished, so it gets more
    ],
)
async def test_mcts_expands_the_leaf_with_the_highest_upper_bound(exploration, expanded):
    worker = tree(STEPS)
    search = MCTS(n=8, step="|", rollout=False, batch=1, exploration=exploration)
    result = await run(search, worker, reward=table(SCORES))
    assert prefixes(worker) == [path for path in expanded for _ in range(2)]
    assert (result.text, result.score) == ("a|c|5", 0.95)


async def test_mcts_values_a_step_by_its_rollout():
    worker = tree({"": ["a|", "b|"], "a|": ["so|1"], "b|": ["so|2", "3", "4"]})
    scores = {"a|so|1": 0.2, "b|so|2": 0.6, "b|3": 0.9, "b|4": 0.1}  # no partial text is scored
    result = await run(MCTS(n=4, step="|", batch=1), worker, reward=table(scores))
    assert prefixes(worker) == ["", "", "a|", "b|", "b|", "b|"]
    assert ([path.text for path in result.candidates], result.text) == (list(scores), "b|3")


async def test_mcts_counts_pending_visits_so_that_a_batch_spreads():
    worker = tree(STEPS | {"b|e|": ["0"], "b|f|": ["0"]})
    await run(MCTS(n=6, step="|", rollout=False, batch=2, exploration=0), worker, reward=table(SCORES))
    # With two visits pending, a is worth 0.9 / 3 against b's 0.5. One at a time, a|c| would be next.
    assert (prefixes(worker)[:6], worker.peak_in_flight) == (["", "", "a|", "a|", "b|", "b|"], 4)


async def test_mcts_without_a_complete_answer_finishes_its_best_line():
    worker = tree(STEPS)
    result = await run(MCTS(n=4, step="|", rollout=False, batch=1), worker, reward=table(SCORES))
    assert (result.text, result.usage.samples) == ("a|c|4", 5)


@pytest.mark.parametrize("rollout", [True, False])
async def test_mcts_spends_n_and_ends_when_every_child_is_terminal(rollout):
    result = await run(MCTS(n=7, rollout=rollout), ScriptedWorker("It is 3"))
    assert (result.answer, result.usage.samples, len(result.candidates)) == ("3", 7, 7)


async def test_mcts_keeps_a_step_whose_rollout_the_budget_cut():
    worker = ScriptedWorker(lambda task: "a b c d" if task.prefix else "so far|")
    result = await run(MCTS(n=4, branching=1, step="|"), worker, budget=Budget(tokens=3))
    assert (result.text, result.candidate.finish_reason, result.score) == ("so far|", "length", -1)


def test_ab_mcts_draws_from_the_stated_posteriors():
    arm, random = ab_mcts._Arm(), Random(0)
    for score in 0.2, 0.9, 1.0:
        arm.add(score)
    # Mean 0.7 and S = 0.38, so kappa = nu = 4, m = 0.525 and tau^2 = (0.1 + 0.38 + 3 * 0.49 / 4) / 4. Mixed over its
    # variance, the normal draw is Student's t.
    student = stats.t(df=4, loc=0.525, scale=math.sqrt(0.211875 / 4))
    for draw, posterior in (ab_mcts._gaussian, student), (ab_mcts._beta, stats.beta(2.6, 1.4)):
        assert stats.kstest([draw(random, arm) for _ in range(20_000)], posterior.cdf).pvalue > 0.01


def test_ab_mcts_credits_a_score_to_the_choices_that_led_to_it():
    root, answer = ab_mcts._Node(), Candidate(prompt="Q?")
    root.add(answer, 1)
    root.add(answer, 2)
    first, second = root.children
    second.add(answer, 4)
    (child,) = second.children
    child.add(answer, 8)
    totals = [(node.wider.total, node.deeper.total, node.subtree.total) for node in (root, first, second, child)]
    assert totals == [(3, 12, 0), (0, 0, 1), (4, 8, 14), (8, 0, 12)]
    assert root.select(lambda arm: arm.total) is child
    assert root.select(lambda arm: -arm.total) is root


async def test_ab_mcts_revises_as_often_as_thompson_sampling_says():
    worker = ScriptedWorker("1")
    async with Scaffold(worker, table({"1": 1.0})) as scaffold:
        for seed in range(400):
            await scaffold.run(ABMCTS(n=2, prior="beta", batch=1), "Q?", seed=seed)
    revisions = sum(len(task.prompt.messages) == 3 for task in worker.tasks)
    # After one score of 1, a Beta(1/2, 1/2) draw beats a Beta(3/2, 1/2) draw with probability 1/2 - 2 / pi^2.
    assert stats.binomtest(revisions, 400, 0.5 - 2 / math.pi**2).pvalue > 0.01


def improving(task):
    """A fresh answer is 1, and a revision is one more than its parent."""
    messages = task.prompt.messages
    return str(int(messages[1].content.split()[-1]) + 1 if len(messages) > 1 else 1)


async def checker(parent):
    return f"Not {parent.answer}."


@pytest.mark.parametrize(
    ("feedback", "said"),
    [("{score} {other}", "0.02 {other}"), (checker, "Not 1."), (lambda parent: parent.text * 2, "11")],
)
async def test_ab_mcts_replies_to_a_parent_and_scores_the_revision_against_the_question(feedback, said):
    async def reward(candidate):
        assert candidate.prompt == Prompt("Q?")
        return int(candidate.answer) / 50

    worker = ScriptedWorker(improving)
    result = await run(ABMCTS(n=40, feedback=feedback), worker, reward=reward)
    chats = {tuple(message.content for message in task.prompt.messages) for task in worker.tasks}
    assert {("Q?",), ("Q?", "1", said)} < chats and {len(chat) for chat in chats} == {1, 3}
    assert int(result.answer) == max(int(each.answer) for each in result.candidates) > 2
    assert (result.usage.samples, worker.peak_in_flight) == (40, 5)


async def test_ab_mcts_begins_each_revision_with_the_text_that_it_was_given():
    worker = ScriptedWorker(improving)
    result = await run(ABMCTS(n=20), worker, prompt=Candidate(prompt="Q?", text="So "))
    assert {(task.prefix, len(task.prompt.messages)) for task in worker.tasks} == {("So ", 1), ("So ", 3)}
    assert {each.text[:3] for each in result.candidates} == {"So "}


@pytest.mark.parametrize("prior", ["gaussian", "beta"])
async def test_ab_mcts_turns_to_the_model_that_scores_better(prior):
    weak, strong = ScriptedWorker("1"), ScriptedWorker("2")
    search = ABMCTS(n=60, roles=["generator", "strong"], prior=prior)
    result = await run(search, weak, roles={"strong": strong}, reward=table({"1": 0.1, "2": 0.9}))
    assert result.answer == "2" and len(strong.tasks) >= 45 and weak.tasks


async def test_ab_mcts_launches_the_next_answer_without_waiting_for_its_whole_batch():
    async def script(task):
        if task.path[0] == 2:
            await until(lambda: len(worker.tasks) == 5)
        return "1"

    worker = ScriptedWorker(script)
    assert (await run(ABMCTS(n=5, batch=3), worker)).usage.samples == 5


@pytest.mark.parametrize(
    ("search", "prompt", "message"),
    [(ABMCTS(), Prompt(text="Once"), "needs a chat"), (ABMCTS(roles=("generator", "big")), "Q?", "role 'big'")],
)
async def test_ab_mcts_refuses_before_it_generates(search, prompt, message):
    worker = ScriptedWorker("1")
    with pytest.raises(ConfigError, match=message):
        await run(search, worker, prompt=prompt)
    assert not worker.tasks


async def test_ab_mcts_refuses_feedback_that_is_not_text():
    with pytest.raises(ConfigError, match="What feedback returns"):
        await run(ABMCTS(n=30, feedback=lambda _: None), ScriptedWorker("1"))


@pytest.mark.parametrize("search", [MCTS(), ABMCTS()], ids=["mcts", "ab_mcts"])
async def test_a_bug_in_a_later_branch_does_not_wait_for_an_earlier_one(search):
    async def inner(ctx, path):
        if next(calls):
            raise KeyError("bug")
        return await ctx.generate(path)

    calls = iter(range(99))
    with pytest.raises(KeyError, match="bug"):
        async with asyncio.timeout(60):
            await run(type(search)(inner), ScriptedWorker(forever))


@pytest.mark.parametrize("kind", [MCTS, ABMCTS])
async def test_a_failure_explains_more_than_the_spent_budget(kind):
    worker = ScriptedWorker(lambda task: WorkerError("broken") if task.path[0] == 1 else forever())
    with pytest.raises(WorkerError, match="broken"):
        await run(kind(n=2), worker, sampling=Sampling(max_tokens=4), budget=Budget(seconds=0.5))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (DVTS, {"n": 6}),
        (DVTS, {"branching": 0}),
        *((Rebase, {"balance": bad}) for bad in (0, -1, math.nan, math.inf, 10**400, "0.2", True)),
        (ParticleFilter, {"step": None}),
        (MCTS, {"exploration": -1}),
        (MCTS, {"branching": 0}),
        (MCTS, {"batch": 0}),
        (MCTS, {"rollout": "yes"}),
        (ABMCTS, {"batch": 0}),
        (ABMCTS, {"prior": "normal"}),
        (ABMCTS, {"prior": []}),
        (ABMCTS, {"feedback": " "}),
        *((ABMCTS, {"roles": bad}) for bad in ((), "generator", [1])),
    ],
)
def test_bad_arguments(kind, options):
    with pytest.raises(ConfigError, match=f"^{next(iter(options))} must"):
        kind(**options)
