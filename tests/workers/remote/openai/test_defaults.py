"""What is sent for options that nobody set."""

import json
from collections import Counter

import pytest

from scaffolding import PromptTooLong, Sampling, Scaffold
from scaffolding.answers import equivalent
from scaffolding.controllers import MajorityVote, Sample
from scaffolding.workers import OpenAIWorker

from tests.support.reciter import save_reciter
from tests.support.recordings import needs_shared, shared
from tests.support.scripts import run
from tests.support.templates import PLAIN
from tests.workers.remote.stub import exchange, refusal, stub, task, whole
from tests.workers.remote.templated import templated

OPTIONS = "temperature", "top_p", "top_k"
OURS = {"temperature": 0.8, "top_p": 1, "top_k": -1}


def options_of(body):
    return {name: body[name] for name in OPTIONS if name in body}


@pytest.mark.parametrize("profile", ["generic", "openai", "vllm", "sglang", "llama.cpp"])
async def test_unset_options_are_left_to_the_server_and_set_ones_are_sent_even_if_neutral(profile):
    (_, unset), (_, given) = [await exchange(whole("x"), task(**each), profile=profile) for each in ({}, {"top_p": 1})]
    assert (options_of(unset), options_of(given)) == ({}, {"top_p": 1})


@pytest.mark.parametrize(
    ("defaults", "sent"),
    [
        ({"temperature": 0.6, "top_k": 20}, {}),
        ({"temperature": 0.0}, OURS),
        ({"top_k": 1}, OURS),
        ({"top_p": 0.001}, OURS),
    ],
)
async def test_vllms_greedy_defaults_are_replaced(defaults, sent):
    async with templated("vllm", PLAIN, "4", defaults=defaults) as server:
        await run(Sample(), OpenAIWorker(server.url))
    assert options_of(server.bodies[0]) == sent


@pytest.mark.parametrize(
    ("generation", "sent"), [({"do_sample": True, "temperature": 0.6, "top_k": 20}, (0.6, 20)), ({}, (0.8, 0))]
)
async def test_servers_that_may_be_greedy_get_the_checkpoints_options(generation, sent, tmp_path):
    save_reciter(tmp_path, "x", generation=generation)
    _, body = await exchange(whole("x"), task(), profile="trtllm", model=str(tmp_path))
    assert (body["temperature"], body["top_k"]) == sent
    _, body = await exchange(whole("x"), task(), profile="transformers", model=str(tmp_path))
    config = json.loads(body["generation_config"])
    assert (body["temperature"], config["top_k"], config["do_sample"]) == (*sent, True)


def greedy_by_default(body):
    return f"Sample {body['seed'] if 'temperature' in body else 0}. " + "So it goes on. " * 20


async def test_samples_that_repeat_under_the_servers_defaults_are_drawn_again():
    async with stub(greedy_by_default, owner="sglang") as server:
        result = await run(MajorityVote(n=6), OpenAIWorker(server.url))
    assert len({each.text for each in result.candidates}) == 6
    assert result.usage.completion_tokens == 3 * len(server.bodies)


async def test_on_an_unknown_server_later_samples_are_corrected():
    async with stub(greedy_by_default) as server, Scaffold(OpenAIWorker(server.url)) as scaffold:
        _, later = [await scaffold.run(MajorityVote(n=4), "Q?") for _ in range(2)]
    assert (len({each.text for each in later.candidates}), len(server.bodies)) == (4, 8)


REFUSALS = {
    "vllm": "This model's maximum context length is {limit} tokens. However, you requested {wanted} output tokens and "
    "your prompt contains at least 5 input tokens, for a total of at least 4097 tokens.",
    "vllm, first check": "max_tokens={wanted} cannot be greater than max_model_len=max_total_tokens={limit}.",
    "older vllm": "'max_tokens' is too large: {wanted}. This model's maximum context length is {limit} tokens and your "
    "request has 30 input tokens ({wanted} > {limit} - 30).",
    "openrouter": "This endpoint's maximum context length is {limit} tokens. However, you requested about {wanted} "
    "tokens (30 of text input, {wanted} in the output).",
    "tgi": "`inputs` tokens + `max_new_tokens` must be <= {limit}. Given: 30 `inputs` tokens and {wanted}",
    "no numbers": "This model's maximum context length is exceeded.",
}
OUTPUT_REFUSALS = {
    "openai": "max_tokens is too large: {wanted}. This model supports at most {limit} completion tokens.",
    "range": "Invalid max_tokens value, the valid range of max_tokens is [1, {limit}]",
    "comparison": "max_tokens: {wanted} > {limit}, the most output tokens for model-3-20240620",
    "our server": "That is above the budget: lower max_tokens to {limit:,}, or raise it.",
    "no numbers": "max_tokens is too large for this model.",
}


def limited(message, limit, prompt):
    def answer(body):
        wanted = body["max_tokens"]
        return refusal(400, message.format(limit=limit, wanted=wanted)) if prompt + wanted > limit else "It is 42."

    return answer


@pytest.mark.parametrize(
    ("message", "prompt"),
    [*((each, 30) for each in REFUSALS.values()), *((each, 0) for each in OUTPUT_REFUSALS.values())],
    ids=[*REFUSALS, *(f"output, {name}" for name in OUTPUT_REFUSALS)],
)
async def test_a_limit_is_learned_once_for_all_samples_and_questions(message, prompt):
    async with stub(limited(message, 4096, prompt)) as server, Scaffold(worker := OpenAIWorker(server.url)) as scaffold:
        worker._completer._limit._head_start = 1  # A busy test machine may be slower to refuse than it was to list.
        results = [await scaffold.run(MajorityVote(n=64), question) for question in ("One?", "And two?")]
    assert [(result.answer, result.errors) for result in results] == [("42", ())] * 2
    assert len(server.bodies) <= 128 + 4
    assert min(body["max_tokens"] for body in server.bodies) > 4000


async def test_a_limit_that_equals_the_context():
    async with stub(limited(REFUSALS["no numbers"], 4096, 30)) as server:
        assert (await run(Sample(), OpenAIWorker(server.url), sampling=Sampling(max_tokens=4096))).answer == "42"


async def test_a_prompt_that_never_fits_is_too_long_and_lowers_no_other_limit():
    def answer(body):
        return refusal(400, REFUSALS["no numbers"]) if body["messages"][0]["content"] == "Long?" else "4"

    async with stub(answer) as server, Scaffold(OpenAIWorker(server.url)) as scaffold:
        with pytest.raises(PromptTooLong):
            await scaffold.run(Sample(), "Long?")
        await scaffold.run(Sample(), "Short?")
    assert (len(server.bodies) < 16, server.bodies[-1]["max_tokens"]) == (True, 32768)


@pytest.mark.parametrize("owner", ["vllm", "sglang"])
@pytest.mark.parametrize(("context", "question"), [(500, 10), (40960, 10), (40960, 9000)])
async def test_a_server_that_counts_the_prompt_never_has_to_refuse(owner, context, question):
    async with templated(owner, PLAIN, "4", context=context) as server:
        await run(MajorityVote(n=2), OpenAIWorker(server.url), prompt="?" * question, sampling=Sampling(temperature=1))
    room = context - len(server.encode(server.seen[0]))
    assert ([body["max_tokens"] for body in server.bodies], server.refusals) == ([min(room, 32768)] * 2, 0)


async def test_openrouters_listed_output_limit():
    card = {"id": "m", "context_length": 128000, "top_provider": {"max_completion_tokens": 16384}}
    async with stub(lambda _: "4", cards=[card]) as server:
        await run(Sample(), OpenAIWorker(server.url))
    assert [body["max_tokens"] for body in server.bodies] == [16384]


async def recorded_vote(rows, n, **sampling):
    """The accuracy of a vote, in percent, on a server that cuts each recorded sample at the limit that it is sent."""
    samples, drawn = {row["question"]: row["samples"] for row in rows}, Counter()

    def answer(body):
        question = body["messages"][0]["content"]
        if question not in samples:
            return "They want one word.</think>OK"
        sample = samples[question][drawn[question]]
        drawn[question] += 1
        usage = {"usage": {"completion_tokens": min(sample["tokens"], body["max_tokens"])}}
        if sample["tokens"] > body["max_tokens"]:
            return whole("Perhaps \\boxed{0}. Wait", "length") | usage
        return whole(f"Perhaps \\boxed{{0}}. No.</think>\\boxed{{{sample['text']}}}") | usage

    async with stub(answer) as server, Scaffold(OpenAIWorker(server.url)) as scaffold:
        results = [
            await scaffold.run(MajorityVote(n=n), row["question"], sampling=Sampling(**sampling)) for row in rows
        ]
    right = [equivalent(result.answer, row["answer"]) for result, row in zip(results, rows, strict=True)]
    return 100 * sum(right) / len(rows)


@needs_shared
async def test_a_vote_with_default_settings_is_within_a_point_of_one_with_no_limit():
    rows = shared("math500_nemotron-nano-9b-v2")[1][::5]
    default, unlimited, short = [
        await recorded_vote(rows, 5, **each) for each in ({}, {"max_tokens": 10**6}, {"max_tokens": 1024})
    ]
    assert abs(default - unlimited) <= 1
    assert (unlimited > 90, short < 50) == (True, True)


@pytest.mark.parametrize("owner", ["vllm", "sglang"])
async def test_short_identical_samples_are_drawn_again_if_one_probe_shows_greedy_defaults(owner):
    def script(body):
        return f"It is {body['seed'] if 'temperature' in body else 0}."

    async with templated(owner, PLAIN, script, hidden=["/render"]) as server:
        result = await run(MajorityVote(n=6), OpenAIWorker(server.url))
    assert len({each.text for each in result.candidates}) == 6
    assert [body["n"] for body in server.bodies if "n" in body] == [8]


async def test_a_small_listed_context_is_not_wasted_on_the_estimate():
    async with stub(lambda _: "4", cards=[{"id": "m", "max_model_len": 64}]) as server:
        await run(Sample(), OpenAIWorker(server.url))
    assert server.bodies[0]["max_tokens"] == 60
