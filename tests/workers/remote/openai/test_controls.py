"""Thinking on or off, reasoning effort and template variables, in each server's spelling."""

import json

import pytest

from scaffolding import ConfigError, Sampling, Scaffold
from scaffolding.controllers import MajorityVote, Sample
from scaffolding.workers import OpenAIWorker
from scaffolding.workers.common.text.thinking import Thinking

from tests.support.reciter import byte_tokenizer
from tests.support.scripts import run
from tests.support.templates import real_template
from tests.workers.remote.stub import exchange, refusal, stub, task, whole
from tests.workers.remote.templated import templated

OFF = {"enable_thinking": False, "thinking": False}
MODELS = """qwen3 qwen3_5_think qwen3_5_nothink qwen3_8 deepseek_r1_distill deepseekv3_v3 deepseekv4_1_flash glm4moe
glm5_2 gptoss gemma4 mistral_medium_3_5 nemotron_3_nano smollm3 qwen2_5 llama3_1""".split()  # noqa: SIM905


@pytest.mark.parametrize("owner", ["vllm", "sglang"])
@pytest.mark.parametrize("name", MODELS)
async def test_a_served_model_sees_the_prompt_that_a_local_one_would_or_is_refused_alike(name, owner):
    tokenizer = byte_tokenizer(real_template(name))
    local, chat = Thinking(tokenizer), [{"role": "user", "content": "Q?"}]
    async with (
        templated(owner, real_template(name), "4") as server,
        Scaffold(worker := OpenAIWorker(server.url)) as scaffold,
    ):
        for options in [
            {},
            {"thinking": True},
            {"thinking": False},
            {"reasoning_effort": "low"},
            {"reasoning_effort": "high"},
        ]:
            sampling = Sampling(**options)
            try:
                variables = json.loads(local.variables(sampling) or "{}")
            except ConfigError:
                with pytest.raises(ConfigError, match=next(iter(options))):
                    await scaffold.run(Sample(), "Q?", sampling=sampling)
                continue
            await scaffold.run(Sample(), "Q?", sampling=sampling)
            prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, **variables)
            assert server.seen[-1] == prompt, options
        assert worker.capabilities.thinks == (local.thinks or None)


async def test_explicit_variables_win():
    sampling = Sampling(thinking=True, chat_template_kwargs={"enable_thinking": False})
    async with templated("vllm", real_template("qwen3"), "4") as server:
        await run(Sample(), OpenAIWorker(server.url), sampling=sampling)
    assert server.seen[0].endswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize(
    ("profile", "options", "fields"),
    [
        ("openai", {"thinking": False}, {"reasoning_effort": "none"}),
        ("openai", {"thinking": True}, {"reasoning_effort": "medium"}),
        ("openai", {"reasoning_effort": "low"}, {"reasoning_effort": "low"}),
        ("ollama", {"thinking": False}, {"reasoning_effort": "none"}),
        ("generic", {"thinking": False}, {"reasoning_effort": "none", "chat_template_kwargs": OFF}),
        ("generic", {"chat_template_kwargs": {"a": 1}}, {"chat_template_kwargs": {"a": 1}}),
        *((each, {"thinking": False}, {"chat_template_kwargs": OFF}) for each in ("vllm", "trtllm", "transformers")),
        ("llama.cpp", {"thinking": False}, {"chat_template_kwargs": OFF}),
    ],
)
async def test_the_spelling_where_the_prompt_cannot_be_seen(profile, options, fields):
    _, body = await exchange(whole("4"), task(**options), profile=profile)
    assert {name: body[name] for name in ("reasoning_effort", "chat_template_kwargs") if name in body} == fields


@pytest.mark.parametrize("profile", ["openai", "ollama"])
async def test_template_variables_are_refused_where_there_is_no_such_field(profile):
    async with stub(None) as server:
        with pytest.raises(ConfigError, match="cannot honour the sampling option chat_template_kwargs"):
            await run(
                Sample(), OpenAIWorker(server.url, profile=profile), sampling=Sampling(chat_template_kwargs={"a": 1})
            )


@pytest.mark.parametrize("options", [{"thinking": False}, {"thinking": True}, {"reasoning_effort": "high"}])
@pytest.mark.parametrize(
    ("profile", "message"),
    [
        ("openai", "Unsupported parameter: '{}' is not supported with this model."),
        ("generic", "Unrecognized request argument supplied: {}"),
        ("ollama", '"m" does not support thinking'),
    ],
)
async def test_a_model_that_does_not_think_ignores_the_controls(profile, message, options):
    def answer(body):
        sent = [field for field in ("chat_template_kwargs", "reasoning_effort") if field in body]
        return refusal(400, message.format(sent[0])) if sent else "The answer is 4."

    async with stub(answer) as server:
        worker = OpenAIWorker(server.url, profile=profile, capacity=1)
        result = await run(MajorityVote(n=4), worker, sampling=Sampling(**options))
    assert (result.answer, result.errors) == ("4", ())
    assert len(server.bodies) <= 4 + 2


@pytest.mark.parametrize(
    ("options", "name"), [({"thinking": False}, "thinking=False"), ({"reasoning_effort": "max"}, "reasoning_effort")]
)
async def test_a_level_that_a_thinking_model_lacks_is_refused_by_name(options, name):
    async with stub(lambda _: refusal(400, "Unsupported value: 'reasoning_effort' does not support that.")) as server:
        with pytest.raises(ConfigError, match=f"refuses {name}"):
            await run(Sample(), OpenAIWorker(server.url, profile="openai"), sampling=Sampling(**options))


@pytest.mark.parametrize(
    "reply",
    [
        whole({"reasoning": "Hmm.", "content": "4"}),
        whole("Hmm.</think>4"),
        whole("4") | {"usage": {"completion_tokens": 90, "completion_tokens_details": {"reasoning_tokens": 80}}},
    ],
)
async def test_a_server_that_thinks_all_the_same_is_not_passed_over(reply):
    with pytest.raises(ConfigError, match="ignores thinking=False"):
        await exchange(reply, task(thinking=False))


async def test_our_own_server_gets_the_task_as_it_is():
    listed = {"thinks": True, "sampling": ["stop", "top_k", "temperature", "thinking", "reasoning_effort"]}
    card = {"id": "m", "owned_by": "scaffolding", "capabilities": listed}
    async with stub(lambda _: whole("a.b", "length", thought_opener="<think>"), cards=[card]) as server:
        sampling = Sampling(thinking=True, reasoning_effort="low", stop=".", top_k=0)
        result = await run(Sample(), OpenAIWorker(server.url), sampling=sampling)
    sent = {"thinking": True, "reasoning_effort": "low", "stop": ["."], "top_k": 0, "separate_reasoning": False}
    assert sent.items() <= server.bodies[0].items()
    assert not {"temperature", "max_tokens"} & server.bodies[0].keys()
    assert (result.thought, result.candidate.thought_closed) == ("a.b", False)
