"""Which server is which, and what each is sent."""

import subprocess
import sys

import pytest

from scaffolding import Candidate, ConfigError, Message, Prompt, Sampling, Scaffold
from scaffolding.controllers import BeamSearch, Sample
from scaffolding.types.prompt import ToolCall
from scaffolding.workers import OpenAIWorker, connect
from scaffolding.workers.remote.openai.profiles import PROFILES

from tests.support import SMOL
from tests.workers.remote.stub import exchange, pieces_of, stub, task, whole

ASKED = [{"role": "user", "content": "Q?"}]
PLAIN = {"model": "m", "messages": ASKED, "seed": 5}
FALLBACKS = {"temperature": 0.8, "top_p": 1}
NEUTRAL = {"max_tokens": 32768, "presence_penalty": 0, "frequency_penalty": 0}
EXTENDED = NEUTRAL | {"min_p": 0, "repetition_penalty": 1, "ignore_eos": False}
OURS = {
    "id": "m",
    "owned_by": "scaffolding",
    "capacity": 5,
    "capabilities": {"continuation": True, "sampling": ["stop"]},
}


@pytest.mark.parametrize(
    ("card", "profile"),
    [
        ({"owned_by": "tensorrt_llm"}, "trtllm"),
        ({"owned_by": "vllm"}, "vllm"),
        ({"owned_by": "sglang"}, "sglang"),
        ({"owned_by": "llamacpp", "status": {"value": "loaded"}}, "llama.cpp"),
        ({"owned_by": "library"}, "ollama"),
        ({"owned_by": "Qwen", "status": {"value": "loaded"}}, "transformers"),
        ({"owned_by": None, "capabilities": ["chat"]}, "generic"),
    ],
)
async def test_detection(card, profile):
    async with stub(None, cards=[{"id": "m", **card}]) as server, OpenAIWorker(server.origin) as worker:
        assert worker.name == f"m at {server.url} ({profile})"


@pytest.mark.parametrize(
    ("profile", "fields"),
    [
        ("generic", {"max_tokens": 32768}),
        ("openai", {"max_completion_tokens": 32768}),
        ("ollama", NEUTRAL | FALLBACKS),
        ("trtllm", EXTENDED | FALLBACKS | {"top_k": 0, "include_stop_str_in_output": True}),
        ("vllm", EXTENDED | {"skip_special_tokens": False, "spaces_between_special_tokens": False}),
        ("sglang", EXTENDED | {"skip_special_tokens": False}),
    ],
)
async def test_the_whole_request(profile, fields):
    _, body = await exchange(whole("x"), task(), profile=profile, stream=False)
    assert body == PLAIN | fields


@pytest.mark.parametrize(
    ("profile", "fields"),
    [
        ("vllm", {"continue_final_message": True, "add_generation_prompt": False}),
        ("sglang", {"continue_final_message": True}),
    ],
)
async def test_a_step_that_continues_the_last_message(profile, fields):
    _, body = await exchange(whole("x"), task(prefix="So,\n\n", stop="\n\n"), profile=profile)
    assert body["messages"] == [*ASKED, {"role": "assistant", "content": "So,\n\n"}]
    assert fields.items() <= body.items()


@pytest.mark.parametrize("profile", ["trtllm", "generic"])
async def test_continuing_through_a_local_template(profile):
    _, body = await exchange(whole("x"), task(prefix="So,\n\n"), profile=profile, tokenizer=SMOL)
    assert body["prompt"].endswith("<|im_start|>user\nQ?<|im_end|>\n<|im_start|>assistant\nSo,\n\n")
    assert "messages" not in body


async def test_a_template_leaves_the_first_token_to_a_tokenizer_that_adds_it(tmp_path):
    from tests.support.models import small_config, small_tokenizer

    tokenizer = small_tokenizer()
    tokenizer.add_bos_token = True
    tokenizer.save_pretrained(tmp_path)
    small_config().save_pretrained(tmp_path)
    _, body = await exchange(whole("x"), task(prefix="So"), profile="trtllm", tokenizer=tmp_path)
    assert body["prompt"] == "user\nQ?</s><s>assistant\nSo"


@pytest.mark.parametrize(
    ("options", "asked", "message"),
    [
        ({"profile": "trtllm", "model": "./engine"}, task(prefix="So"), "continues only raw text.*tokenizer="),
        ({"profile": "openai"}, task(prefix="So"), "starts a new turn"),
        ({"profile": "ollama"}, task(prefix="So"), "starts a new turn"),
        ({"profile": "ollama"}, task(Prompt(text="Q")), "raw text"),
        ({"profile": "transformers"}, task(Prompt(token_ids=[1])), "raw token ids"),
        ({"profile": "vllm"}, task(Prompt(token_ids=[1]), prefix="So"), "text after token ids"),
    ],
)
async def test_what_a_server_cannot_take_is_refused_with_the_reason(options, asked, message):
    with pytest.raises(ConfigError, match=message):
        await exchange(whole("x"), asked, **options)


async def test_an_unknown_server_is_not_assumed_to_honour_extensions():
    async with stub(lambda _: whole("a\n\n")) as server, Scaffold(OpenAIWorker(server.url), lambda _: 1.0) as scaffold:
        with pytest.raises(ConfigError, match=r"\(generic\) cannot honour the sampling option top_k"):
            await scaffold.run(Sample(), "Q?", sampling=Sampling(top_k=5))
        with pytest.raises(ConfigError, match=r"\(generic\) cannot continue"):
            await scaffold.run(BeamSearch(n=2), "Q?")


async def test_our_server_is_asked_only_for_what_it_offers_and_exchanges_token_ids():
    reply = whole("x", token_ids=[7, 8, 9], prefix_token_ids=[3])
    async with stub(lambda _: reply, cards=[OURS, {"id": "vote"}]) as server, OpenAIWorker(server.url) as worker:
        (delta,) = await pieces_of(worker, task(Prompt(token_ids=[1]), prefix="So", prefix_ids=(2,)))
        assert (worker.capacity, worker.capabilities.sampling) == (5, {"stop"})
    assert (delta.token_ids, delta.prefix_ids) == ((7, 8, 9), (3,))
    sent = {"model": "m", "prompt": [1], "prefix": "So", "prefix_token_ids": [2], "return_token_ids": True}
    sent |= {"stream": True, "stream_options": {"include_usage": True}}
    assert server.bodies == [sent | {"max_tokens": 32768, "seed": 2**62 + 5}]


@pytest.mark.parametrize("profile", PROFILES)
async def test_confidence_is_refused_even_if_the_server_lists_it(profile):
    card = OURS | {"capabilities": {"continuation": True, "sampling": ["confidence"]}}
    async with stub(None, cards=[card]) as server, Scaffold(OpenAIWorker(server.url, profile=profile)) as scaffold:
        with pytest.raises(ConfigError, match="cannot honour the sampling option confidence"):
            await scaffold.run(Sample(), "Q?", sampling=Sampling(confidence=True))
    assert server.bodies == []


async def test_a_tokenizer_is_not_advised_where_it_cannot_help():
    card = OURS | {"capabilities": {"continuation": False, "sampling": ["stop"]}}
    async with stub(None, cards=[card]) as server, Scaffold(OpenAIWorker(server.url), lambda _: 1.0) as scaffold:
        with pytest.raises(ConfigError, match="cannot continue a partial answer: use a worker that can"):
            await scaffold.run(lambda ctx, prompt: ctx.generate(Candidate(prompt=prompt, text="So")), "Q?")


async def test_extra_fields_are_added_and_removed():
    _, body = await exchange(
        whole("x"), task(temperature=1), extra_body={"reasoning_effort": "low", "temperature": None}
    )
    assert (body["reasoning_effort"], "temperature" in body) == ("low", False)


async def test_tool_turns_are_sent_in_the_protocols_shape():
    call = Message(role="assistant", content="", tool_calls=(ToolCall(id="1", name="f", arguments="{}"),))
    _, body = await exchange(whole("x"), task(Prompt([call, Message(role="tool", content="4", tool_call_id="1")])))
    function = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    assert (body["messages"][0]["tool_calls"], body["messages"][1]["tool_call_id"]) == ([function], "1")


@pytest.mark.parametrize(
    ("cards", "model", "chosen"),
    [
        ([{"id": "lora", "parent": "a"}, {"id": "a"}], None, "a"),
        ([{"id": "a"}, {"id": "b"}], "b", "b"),
        (404, "c", "c"),
    ],
)
async def test_the_model(cards, model, chosen):
    async with stub(lambda _: "x", cards=cards) as server, OpenAIWorker(server.url, model=model) as worker:
        await pieces_of(worker, task())
    assert server.bodies[0]["model"] == chosen


@pytest.mark.parametrize(
    ("cards", "model", "message"),
    [
        ([{"id": "a"}, {"id": "b"}], None, r"several models \(a, b\).*--model"),
        (404, None, "lists no models"),
        (401, "a", "SCAFFOLDING_API_KEY"),
        ([OURS], "vote(n=4)", "use an OpenAI client"),
    ],
)
async def test_a_model_that_cannot_be_settled(cards, model, message):
    async with stub(None, cards=cards) as server:
        with pytest.raises(ConfigError, match=message):
            await OpenAIWorker(server.url, model=model).__aenter__()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"profile": "tgi"}, "profile must be one of"),
        ({"capacity": 0}, "capacity"),
        ({"timeout": 0}, "timeout"),
        ({"timeout": float("nan")}, "timeout"),
        ({"model": 3}, "model"),
        ({"extra_body": {"max_tokens": 9}}, "cannot set 'max_tokens'"),
        ({"extra_body": {"x": object()}}, "JSON"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ConfigError, match=message):
        connect("http://127.0.0.1:1/v1", **options)


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_remote_specs_import_no_model_library():
    done = python(
        "import sys; from scaffolding.workers import connect\n"
        "print([type(connect('http://127.0.0.1:1', reward=reward)).__name__ for reward in (False, True)])\n"
        "print({'torch', 'transformers'} & sys.modules.keys())"
    )
    assert done.stdout == "['OpenAIWorker', 'RemoteRewardWorker']\nset()\n", done.stderr


def test_without_aiohttp_the_error_names_the_extra():
    done = python(
        "import sys; sys.modules['aiohttp'] = None\nfrom scaffolding.workers import connect; connect('http://127.0.0.1:1')"
    )
    assert 'pip install ".[remote]"' in done.stderr.splitlines()[-1]
