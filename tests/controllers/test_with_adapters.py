from collections import Counter

import pytest

from scaffolding import ConfigError, Sampling, Scaffold
from scaffolding.apps.controller_specs import parse_controller
from scaffolding.controllers import Cascade, MajorityVote, Refine, Sample, WithAdapters
from scaffolding.testing import ScriptedWorker

NAMES = [None, "a", "b"]


def adapted(script=lambda task: f"It is {task.seed}"):
    worker = ScriptedWorker(script)
    worker.capabilities = worker.capabilities.model_copy(update={"adapters": ("a", "b")})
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


async def test_a_search_deals_its_steps_unless_it_is_inside():
    def steps(task):
        return "It is 4" if task.prefix else "First\n\n"

    await run(parse_controller("beam(with_adapters(names=['a', 'b']), n=4)"), worker := adapted(steps))
    assert dealt(worker) == ["a", "b"] * 4
    await run(parse_controller("vote(with_adapters(beam(n=4), names=['a', 'b']), n=2)"), worker := adapted(steps))
    assert dealt(worker) == ["a"] * 8 + ["b"] * 8


async def test_a_name_that_the_worker_lacks_fails_before_any_sample():
    with pytest.raises(ConfigError, match="no adapter 'c': it has a, b"):
        await run(MajorityVote(WithAdapters(names=["a", "c"]), n=1), worker := adapted())
    assert worker.tasks == []


@pytest.mark.parametrize("arguments", ["", "names='a'", "names=[]", "names=[1]", "names=['']"])
def test_bad_names(arguments):
    with pytest.raises(ConfigError, match=r"names|Sampling\.adapter"):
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
