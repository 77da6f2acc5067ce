import pytest
from ray_support import CPUS

from support import need_module


@pytest.fixture(autouse=True)
def no_other_cluster(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


@pytest.fixture(scope="module")
def address():
    """Of a cluster on loopback, which this process has joined as a user's program would have."""
    need_module("ray")
    from scaffolding.workers.distributed.ray.connection import joined_to, local_cluster

    with local_cluster(CPUS) as address, joined_to(address):
        yield address
