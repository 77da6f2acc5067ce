import asyncio
from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from scaffolding import ConfigError, Sampling, Scaffold
from scaffolding.apps.controller_specs import parse_controller
from scaffolding.controllers import Agent, Cascade, MajorityVote, Refine, Sample, WithAdapters
from scaffolding.testing import ScriptedWorker

from tests.controllers.sweeps import seeds
from tests.tools.helpers import add, call, results

NAMES = [None, "a", "b"]
FOUR = WithAdapters(names=["a", "b", "c", "d"])
# Every method that fans out, with a width of two.
VOTES = ["vote", "best_of_n", "weighted_vote", "adaptive", "deepconf", "cascade", "ab_mcts"]
VOTES = [f"{name}({{}}, n=2)" for name in VOTES] + ["esc({}, n=2, window=2)"]
SEARCHES = [f"{name}({{}}, n=2)" for name in ("beam", "rebase", "particles", "mcts")]
SEARCHES += ["dvts({}, n=2, branching=1)", "dvts({}, n=2, branching=2)"]
WIDE = VOTES + SEARCHES
# The methods that call their controller several times, one after another.
SEQUENTIAL = ["refine({})", "budget_forcing({})", "dynasor({}, chunk_tokens=1)"]


def adapted(script=lambda task: f"It is {task.seed}"):
    worker = ScriptedWorker(script)
    worker.capabilities = worker.capabilities.model_copy(update={"adapters": ("a", "b", "c", "d")})
    return worker


def dealt(worker):
    return [task.sampling.adapter for task in sorted(worker.tasks, key=lambda task: task.path)]


async def run(controller, worker, *, roles=None, **sampling):
    async with Scaffold(worker, reward=lambda _: 0.5, roles=roles or {}) as scaffold:
        return await scaffold.run(controller, "Q?", sampling=Sampling(**sampling), seed=1)


@pytest.mark.parametrize("method", ["vote", "best_of_n", "weighted_vote", "adaptive", "esc", "deepconf", "ab_mcts"])
async def test_samples_are_dealt_in_turn(method):
    await run(parse_controller(f"{method}(with_adapters(names={NAMES}), n=24)"), worker := adapted(), adapter="b")
    assert dealt(worker) == NAMES * 8


@pytest.mark.parametrize(
    "spec",
    [
        "vote(best_of_n(with_adapters(names={}), n=3), n=4)",
        "vote(best_of_n(with_adapters(names={}), n=2), n=6)",
        "vote(with_adapters(best_of_n(n=4), names={}), n=3)",
    ],
)
async def test_nested_methods_deal_evenly(spec):
    await run(parse_controller(spec.format(NAMES)), worker := adapted())
    assert Counter(dealt(worker)) == dict.fromkeys(NAMES, 4)


def nested(*methods, names="abcd"):
    """`with_adapters` inside `methods`, which are listed from the outside in."""
    spec = f"with_adapters(names={list(names)})"
    for method in reversed(methods):
        spec = method.format(spec)
    return parse_controller(spec)


def two_steps(task):
    return "so 4" if task.prefix.endswith("\n\n") else "Think.\n\nso 4"


async def deal(controller, script="It is 4"):
    await run(controller, worker := adapted(script), roles={"strong": worker}, max_tokens=16)
    return dealt(worker)


@pytest.mark.parametrize("outer", WIDE)
async def test_two_methods_of_width_two_use_four_adapters_once_each(outer):
    for inner in WIDE:
        assert await deal(nested(outer, inner)) == ["a", "b", "c", "d"], inner


@pytest.mark.parametrize("seed", seeds(30))
async def test_any_nesting_deals_evenly_whatever_the_timing(seed):
    random = Random(seed)
    # A cascade is left out because it would escalate on unfinished steps, and its strong calls have their own test.
    methods = random.choices([method for method in WIDE if "cascade" not in method], k=2)
    methods.insert(random.randrange(3), random.choice(["vote({}, n=3)", "beam({}, n=1)", *SEQUENTIAL[:2]]))

    async def script(task):
        for _ in range(random.randrange(20)):
            await asyncio.sleep(0)
        return two_steps(task)

    adapters = await deal(nested(*methods), script)
    assert adapters == await deal(nested(*methods), two_steps)
    counts = Counter(filter(None, adapters))  # A critique runs on the base model.
    assert counts == dict.fromkeys("abcd", counts.total() // 4), methods


@pytest.mark.parametrize("method", [*SEQUENTIAL, "mcts({}, n=1, rollout=False)"])
async def test_sequential_methods_in_a_vote_deal_each_stage_evenly(method):
    counts = Counter(filter(None, await deal(nested("vote({}, n=4)", method), two_steps)))
    assert counts == dict.fromkeys("abcd", counts.total() // 4) and counts["a"] > 1


async def test_agents_in_a_vote_deal_each_turn_evenly():
    def script(task):
        return "It is 2" if results(task.prompt) else call("add", a=1)

    assert await deal(MajorityVote(Agent(FOUR, tools=[add]), n=4), script) == list("abbccdda")


async def test_the_strong_calls_of_cascades_are_dealt_evenly():
    cheap, strong = adapted(), adapted()
    await run(MajorityVote(Cascade(FOUR, n=4), n=4), cheap, roles={"strong": strong})
    assert (dealt(cheap), dealt(strong)) == (list("abcd") * 4, list("abcd"))


@pytest.mark.parametrize("search", ["rebase({}, n=4)", "mcts({}, n=4, branching=4, rollout=False)"])
async def test_a_narrower_last_round_is_dealt_evenly(search):
    def one_long_path(task):
        return "Think.\n\n" if task.path[1] == 0 or ("mcts" in search and not task.prefix) else "It is 4"

    adapters = await deal(nested("vote({}, n=4)", search), one_long_path)
    assert adapters[4::5] == list("abcd") and Counter(adapters) == dict.fromkeys("abcd", 5)


async def test_the_subtrees_of_dvts_share_one_rotation():
    assert await deal(nested("dvts({}, n=4, branching=2)")) == list("abcd")


@pytest.mark.parametrize("method", [*WIDE, *SEQUENTIAL])
async def test_a_single_method_deals_by_ordinal(method):
    async def by_ordinal(ctx, prompt):
        return await ctx.run(Sample(), prompt, adapter="abc"[ctx.ordinal % 3])

    controller = nested(method, names="abc")
    assert await deal(controller, two_steps) == await deal(replace(controller, controller=by_ordinal), two_steps)


async def test_a_search_deals_its_steps_unless_it_is_inside():
    def steps(task):
        return "It is 4" if task.prefix else "First\n\n"

    await run(parse_controller("beam(with_adapters(names=['a', 'b']), n=4)"), worker := adapted(steps))
    assert dealt(worker) == ["a", "b"] * 4
    await run(parse_controller("vote(with_adapters(beam(n=4), names=['a', 'b']), n=2)"), worker := adapted(steps))
    assert dealt(worker) == ["a"] * 8 + ["b"] * 8


async def test_a_name_that_the_worker_lacks_fails_before_any_sample():
    with pytest.raises(ConfigError, match="no adapter 'z': it has a, b, c, d"):
        await run(MajorityVote(WithAdapters(names=["a", "z"]), n=1), worker := adapted())
    assert worker.tasks == []


@pytest.mark.parametrize("arguments", ["", "names='a'", "names=[]", "names=[1]", "names=['']"])
def test_bad_names(arguments):
    with pytest.raises(ConfigError, match="names"):
        parse_controller(f"with_adapters({arguments})")


@pytest.mark.parametrize("controller", [Cascade(n=2), Refine(critic="strong", rounds=1)])
async def test_another_role_does_not_inherit_the_adapter(controller):
    strong = ScriptedWorker("It is 4")
    await run(controller, worker := adapted(), roles={"strong": strong}, adapter="a")
    assert (set(dealt(worker)), dealt(strong)) == ({"a"}, [None])


async def test_a_context_counts_on_from_its_parent():
    seen = []

    async def child(ctx, prompt):
        seen.append(ctx.ordinal)
        return await Sample()(ctx, prompt)

    async def root(ctx, prompt):
        await child(ctx, prompt)
        await ctx.gather(child, [prompt] * 2)
        return await ctx.run(MajorityVote(child, n=2), prompt)

    await run(root, adapted())
    assert seen == [0, 1, 2, 3, 4]
