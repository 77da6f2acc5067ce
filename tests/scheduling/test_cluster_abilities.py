"""Who may join a cluster."""

import pytest

from scaffolding import Capabilities, ConfigError
from scaffolding.scheduling.cluster import Cluster
from scaffolding.testing import ScriptedWorker


def generator(**able):
    worker = ScriptedWorker("It is 4")
    worker.capabilities = Capabilities(generate=True, **able)
    return worker


@pytest.mark.parametrize(
    ("first", "lacking"),
    [
        ({"images": True}, "images"),
        ({"sampling": frozenset({"adapter"})}, "adapter"),
        ({"adapters": ("a", "b")}, "the adapter 'b'"),
    ],
)
async def test_a_member_needs_every_ability_of_the_first(first, lacking):
    cluster = Cluster()
    cluster.join(generator(**first))
    cluster.join(generator(images=True, sampling=frozenset({"adapter", "stop"}), adapters=("c", "b", "a")))
    with pytest.raises(ConfigError, match=rf"it lacks {lacking}\.$"):
        cluster.join(generator(adapters=("a",)))
    assert (len(cluster.members), cluster.capabilities) == (2, generator(**first).capabilities)
