"""SmolLM2's own weights on the embedded engine."""

import asyncio

import pytest

from scaffolding.workers import TorchWorker

from tests.support import SMOL


@pytest.fixture(name="worker", scope="module")
def worker_fixture():
    """Loaded once for a file. A test may count on what its own file has left in the cache, and on nothing else."""
    worker = TorchWorker(SMOL, dtype="float32")
    asyncio.run(worker.__aenter__())
    yield worker
    asyncio.run(worker.__aexit__())
