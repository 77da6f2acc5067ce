import pytest

from tests.support import need_module
from tests.workers.distributed.ray.helpers import CPUS


@pytest.fixture(autouse=True)
def no_other_cluster(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


@pytest.fixture(scope="module")
def address():
    """The address of a loopback cluster, which this process has joined as a user's program would have."""
    need_module("ray")
    from scaffolding.workers.distributed.ray.connection import joined_to, local_cluster

    with local_cluster(CPUS) as address, joined_to(address):
        yield address
