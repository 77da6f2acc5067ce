"""A sample whose token is rejected fails alone, and leaves the prefix cache right for everyone else."""

import asyncio

import pytest
import torch

from scaffolding import GenerateTask, Prompt, Sampling, WorkerError

from tests.support import need_module
from tests.support.models import (
    assert_idle,
    assert_matches,
    complete,
    make_embedding_nan,
    random_ids,
    save_random,
    small_config,
)

pytestmark = [pytest.mark.usefixtures("overlap"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]

PROMPT = random_ids(9, 1)
DOOMED = 13  # the seed of the samples that `fail_at` makes fail


def fail_at(worker, position):
    """Turn the logits at `position` into NaN for the `DOOMED` samples. Their keys and values stay finite."""
    runner = worker.engine.runner
    sample = runner.sample

    def sample_with_nan(logits, thresholds, sampling_batch, step, positions):
        for index, sequence in enumerate(step.decode_batch.sequences):
            if sequence.seed == DOOMED and step.positions[index] == position:
                logits[index] = torch.nan
        return sample(logits, thresholds, sampling_batch, step, positions)

    runner.sample = sample_with_nan


async def attempt(worker, prompt, seed=0, **options):
    """One greedy sample, as its tokens and the error that ended it, if any."""
    sampling = Sampling(**{"temperature": 0, "logprobs": True, "max_tokens": 6, "ignore_eos": True} | options)
    deltas, error = [], None
    try:
        task = GenerateTask(prompt=Prompt(token_ids=prompt), sampling=sampling, seed=seed)
        deltas.append(await worker.generate(task, deltas.append))
    except WorkerError as caught:
        error = caught
    return [token for delta in deltas for token in delta.token_ids], error


async def assert_cached_and_right(worker, model, turn):
    """A later prompt that runs through the failed turn reuses it, and gets transformers' logits."""
    assert_idle(worker)
    later = [*PROMPT, *turn, 21, 22, 23]
    result = await complete(worker, [later], max_tokens=2)
    assert_matches(model, later, result.candidate)
    assert result.usage.cached_tokens == len(PROMPT) + len(turn) - 1
    assert_idle(worker)


@pytest.mark.parametrize("siblings", [1, 2])
async def test_logits_that_are_not_finite(siblings, runner, make_worker, small):
    async with make_worker() as worker:
        fail_at(worker, len(PROMPT) + 1)
        *failed, (sound, no_error) = await asyncio.gather(
            *(attempt(worker, PROMPT, DOOMED) for _ in range(siblings)), attempt(worker, PROMPT[:5], max_tokens=4)
        )
        assert (len(sound), no_error) == (4, None)
        assert [(len(turn), type(error), "not finite" in str(error)) for turn, error in failed] == [
            (2, WorkerError, True)
        ] * siblings
        await assert_cached_and_right(worker, small[1], failed[0][0])


@pytest.mark.parametrize("siblings", [1, 2])
async def test_a_grammar_that_meets_a_dead_end(siblings, make_worker, small):
    need_module("llguidance")
    loop = {"$ref": "#/$defs/x"}
    endless = {"type": "array", "items": loop, "minItems": 1, "$defs": {"x": loop}}
    async with make_worker() as worker:
        *failed, (sound, no_error) = await asyncio.gather(
            *(attempt(worker, PROMPT, json_schema=endless, ignore_eos=False) for _ in range(siblings)),
            attempt(worker, PROMPT[:5], regex="a{3}", ignore_eos=False),
        )
        assert (len(sound), no_error) == (4, None)
        assert all(type(error) is WorkerError and "json_schema failed on the way" in str(error) for _, error in failed)
        await assert_cached_and_right(worker, small[1], failed[0][0])


@pytest.mark.parametrize("together", [False, True], ids=["later", "in the same step"])
async def test_a_prompt_that_gives_nan_does_not_fail_those_that_share_its_start(
    together, runner, make_worker, tmp_path
):
    """A masked NaN value still reaches the earlier tokens of its prefill chunk, since 0 times NaN is NaN."""
    model = save_random(tmp_path, small_config())
    make_embedding_nan(tmp_path, 1)
    neighbour = [*PROMPT, 5, 6]
    async with make_worker(tmp_path) as worker:
        failing = asyncio.create_task(attempt(worker, [*PROMPT, 1, 9]))
        if not together:
            await failing
        (tokens, no_error), (_, error) = await asyncio.gather(attempt(worker, neighbour, max_tokens=2), failing)
        assert (no_error, "not finite" in str(error)) == (None, True)
        again = (await complete(worker, [neighbour], max_tokens=2)).candidate
        assert_matches(model, neighbour, again)
        assert list(again.token_ids) == tokens
        assert_idle(worker)
