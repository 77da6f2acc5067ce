"""Real engines: how much of a search's prefix reuse survives being spread over replicas. `-s` prints the figures."""

import asyncio
import zlib

import pytest
import torch

from scaffolding import Prompt, Sampling, Scaffold
from scaffolding.controllers import BeamSearch
from scaffolding.scheduling import pool
from scaffolding.workers import TorchWorker
from scaffolding.workers.distributed.rpc import Timeouts

from tests.support.models import random_ids, save_random, small_config
from tests.workers.distributed.rpc.in_memory import MemoryCluster

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_random(folder := tmp_path_factory.mktemp("small"), small_config())
    return folder


async def reward(candidate):
    return zlib.crc32(repr(candidate.token_ids).encode()) / 2**32


async def search(folder, replicas, capacity, width, searches):
    """The prompt tokens reused, and how many replicas took part. The prompt is short, which is the hard case."""
    beam, sampling = (
        BeamSearch(n=width, step=None, step_tokens=8, max_steps=6),
        Sampling(ignore_eos=True, max_tokens=48),
    )
    engines = [
        TorchWorker(folder, dtype=torch.float32, max_batch=capacity, cache_tokens=16384) for _ in range(replicas)
    ]
    async with Scaffold(engines), Scaffold(MemoryCluster(engines, timeouts=Timeouts()), reward) as scaffold:
        prompts = [Prompt(token_ids=random_ids(16, seed)) for seed in range(searches)]
        results = await asyncio.gather(
            *(scaffold.run(beam, prompt, sampling=sampling, seed=1, kind="text") for prompt in prompts)
        )
    used = {span.worker for result in results for span in result.trace.spans if span.kind == "generate"}
    return sum(result.usage.cached_tokens for result in results), len(used)


@pytest.mark.parametrize(
    ("capacity", "width", "searches", "replicas_used"), [(16, 16, 1, 1), (4, 16, 1, 4), (16, 8, 10, 4), (4, 8, 4, 4)]
)
async def test_a_beam_search_on_four_replicas_reuses_most_of_what_it_does_on_one(
    folder, monkeypatch, capacity, width, searches, replicas_used
):
    monkeypatch.setattr(pool, "AFFINITY_TIMEOUT", 600)  # Otherwise the result would depend on the machine's load.
    one, _ = await search(folder, 1, capacity, width, searches)
    four, used = await search(folder, 4, capacity, width, searches)
    print(f"\n{searches} of width {width}, capacity {capacity}: {four} of {one} tokens, {four / one:.1%}")
    assert one > 0.9 * searches * width * sum(16 + 8 * step for step in range(6))
    assert four >= 0.9 * one
    assert used == replicas_used
