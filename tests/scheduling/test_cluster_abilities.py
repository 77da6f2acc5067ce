"""Who may join a cluster, now that members differ in images and adapters."""

import pytest

from scaffolding import Capabilities, ConfigError, Prompt, Sampling, Scaffold, Score, Worker
from scaffolding.controllers import BestOfN, Sample
from scaffolding.rewards import FunctionReward
from scaffolding.scheduling.cluster import Cluster
from scaffolding.testing import ScriptedWorker

from tests.support.images import solid


class Blind(Worker):
    """A reward as a release from before images declares it."""

    capabilities = Capabilities(score=True)

    async def score(self, task):
        return Score(value=1)


def generator(**able):
    worker = ScriptedWorker("It is 4")
    worker.capabilities = Capabilities(generate=True, **able)
    return worker


async def test_an_earlier_releases_reward_joins_a_function_and_never_gets_images():
    cluster, function, blind = Cluster(), FunctionReward(lambda _: 0), Blind()
    cluster.join(function)
    cluster.join(blind)
    assert (cluster.members, cluster.capabilities.images) == ([function, blind], False)
    shown = Prompt("Q?", images=[solid("red")])
    async with Scaffold(ScriptedWorker("It is 4"), cluster) as scaffold:
        assert (await scaffold.run(BestOfN(n=8), "Q?")).score == 1
        with pytest.raises(ConfigError, match="Blind cannot see"):
            await scaffold.run(BestOfN(n=8), shown)
        cluster.leave(blind)
        assert cluster.capabilities.images
        assert (await scaffold.run(BestOfN(n=8), shown)).score == 0


async def test_an_earlier_releases_engine_joins_todays():
    cluster, options = Cluster(), frozenset(Sampling.model_fields)
    cluster.join(generator(sampling=options))
    cluster.join(generator(sampling=options - {"adapter"}))
    assert len(cluster.members) == 2


async def test_a_member_needs_the_adapters_of_the_first():
    cluster = Cluster()
    cluster.join(generator(adapters=("a", "b")))
    cluster.join(generator(adapters=("c", "b", "a")))
    with pytest.raises(ConfigError, match=r"it lacks the adapter 'b'\.$"):
        cluster.join(generator(adapters=("a",)))


async def test_a_trace_has_the_prompts_images():
    prompt = Prompt("Q?", images=[solid("red")])
    async with Scaffold(ScriptedWorker("It is 4")) as scaffold:
        assert (await scaffold.run(Sample(), prompt)).trace.images == prompt.images
