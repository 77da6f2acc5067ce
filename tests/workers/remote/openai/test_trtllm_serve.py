"""`OpenAIWorker` on a stand-in for trtllm-serve, which has the limits that each release's source shows."""

from contextlib import asynccontextmanager
from itertools import cycle

import pytest

from scaffolding import ConfigError, Prompt, PromptTooLong, Sampling, WorkerError
from scaffolding.controllers import BeamSearch, BestOfN, Sample
from scaffolding.workers import OpenAIWorker

from tests.support.scripts import run
from tests.workers.remote.stub import exchange, pieces_of, refusal, stub, task, whole
from tests.workers.trtllm.standin import NEW, OLD, OLDEST, TOO_LONG

SAMPLER_OPTIONS = ["min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"]


@asynccontextmanager
async def trtllm_serve(version, samples=((("Yes", 1),),), *, second_end_token=False):
    """Each sample is a list of tokens with their ranks. The token of rank r has the log-probability -r."""
    remaining = cycle(samples)

    def entry(token, rank, alternatives):
        # Only 1.2 has no value for a sampled token that is not among the alternatives.
        return {"token": token, "logprob": -9999.0 if version == OLD and rank > alternatives else -rank}

    def answer(body):
        alternatives = body.get("top_logprobs", 0)
        if "prompt_ignore_length" in body and version != NEW:
            return refusal(400, "Extra inputs are not permitted")
        if "prompt" in body and body.get("logprobs") and version != NEW:
            return refusal(400, str([{"msg": "Value error, logprobs is not supported", "input": body}]))
        if alternatives > 1 and version == OLDEST:
            return refusal(400, "This backend only supports logprobs=1")
        if alternatives and second_end_token and not body.get("include_stop_str_in_output"):
            return refusal(400, "token_ids and logprobs have different lengths")
        tokens = next(remaining)
        logprobs = {"content": [entry(token, rank, alternatives) for token, rank in tokens]}
        return whole("".join(token for token, _ in tokens), logprobs=logprobs if alternatives else None)

    async with stub(answer, owner="tensorrt_llm", version=version) as server:
        yield server


@pytest.mark.parametrize("version", [OLDEST, OLD, NEW])
async def test_best_of_n_ranks_by_the_sampled_tokens_own_logprobs(version):
    likelier, all_second = [("1", 1), ("1", 1), ("1", 1), ("1", 3)], [("2", 2)]
    async with trtllm_serve(version, [likelier, all_second]) as server:
        result = await run(BestOfN(n=2), OpenAIWorker(server.url))
    assert (result.text, result.score, result.errors) == ("1111", -1.5, ())


async def test_a_sample_without_a_logprob_fails_alone_and_its_tokens_count():
    async with trtllm_serve(OLD, [[("1", 1), ("1", 21)], [("2", 20)]]) as server:
        result = await run(BestOfN(n=2), OpenAIWorker(server.url))
    assert [(each.text, each.score) for each in result.candidates] == [("2", -20)]
    assert ["left out the log-probability" in str(error) for error in result.errors] == [True]
    assert result.usage.completion_tokens == 6


@pytest.mark.parametrize("profile", ["openai", "generic", "vllm"])
@pytest.mark.parametrize(
    "logprobs", [{"content": [{"token": "x", "logprob": -9999}]}, {"tokens": ["x"], "token_logprobs": [-9999]}]
)
async def test_the_sentinel_is_no_score_on_any_server(profile, logprobs):
    with pytest.raises(WorkerError, match="left out the log-probability"):
        await exchange(whole("x", logprobs=logprobs), task(logprobs=True), profile=profile)


async def test_a_search_without_a_reward_is_told_that_completions_have_no_logprobs():
    async with trtllm_serve(OLD) as server:
        with pytest.raises(ConfigError, match=r"refuses logprobs on /completions\. Drop .* score with a reward"):
            await run(BeamSearch(n=2), OpenAIWorker(server.url), prompt=Prompt(text="Q?"))


async def test_logprobs_work_on_a_model_with_a_second_end_token():
    async with trtllm_serve(OLD, second_end_token=True) as server, OpenAIWorker(server.url) as worker:
        (delta,) = await pieces_of(worker, task(logprobs=True))
    assert delta.logprobs == (-1,)


@pytest.mark.parametrize("option", SAMPLER_OPTIONS)
@pytest.mark.parametrize("version", [OLD, "1.3.0rc5", None], ids=["old", "preview", "unknown"])
async def test_options_that_the_release_may_ignore_are_refused(version, option):
    async with trtllm_serve(version) as server:
        with pytest.raises(ConfigError, match=f"cannot honour the sampling option {option}"):
            await run(Sample(), OpenAIWorker(server.url), sampling=Sampling(**{option: 0.5}))
    assert server.bodies == []


@pytest.mark.parametrize("option", SAMPLER_OPTIONS)
async def test_presence_and_frequency_penalties_skip_the_prompt(option):
    async with trtllm_serve(NEW) as server:
        await run(Sample(), OpenAIWorker(server.url), sampling=Sampling(**{option: 0.5}))
    (body,) = server.bodies
    assert body[option] == 0.5
    assert body.get("prompt_ignore_length") == (2**31 - 1 if option in SAMPLER_OPTIONS[2:] else None)


async def test_a_search_is_refused_under_penalties_that_would_miss_the_earlier_steps():
    async with trtllm_serve(NEW) as server:
        with pytest.raises(ConfigError, match="cannot continue a partial answer under presence_penalty"):
            await run(BeamSearch(n=2), OpenAIWorker(server.url), sampling=Sampling(presence_penalty=1))
    assert server.bodies == []


@pytest.mark.parametrize("message", TOO_LONG.values(), ids=TOO_LONG)
async def test_a_long_prompt(message):
    with pytest.raises(PromptTooLong, match="9000"):
        await exchange(refusal(400, message.format(length=9000, limit=8192)), task(), owner="tensorrt_llm")
