"""SmolLM2-135M behind llama-server, transformers serve and our own server."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from remote_stub import counts_of, pieces_of, task, text_of

from scaffolding import Candidate, ConfigError, Prompt, PromptError, Sampling, Scaffold, ScoreTask
from scaffolding.controllers import BeamSearch, MajorityVote
from scaffolding.testing import check_worker
from scaffolding.workers import ClassifierWorker, OpenAIWorker, connect

from support import ROOT, SMOL, SST2, missing, need_module
from support.scripts import spans
from support.servers import INSTALLED, serving

ADDRESS = ("--host", "127.0.0.1", "--port", "{port}")
STORY = "Write a long story about the sea."
KEY = "a-key-for-the-tests"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    program = INSTALLED / "llama.cpp/bin/llama-server"
    if not program.exists():
        missing("llama-server is not installed: run `make servers`")
    need_module("gguf")
    from remote_gguf import convert

    model = tmp_path_factory.mktemp("gguf") / "smol.gguf"
    convert(SMOL, model)
    options = ("--offline", "--no-webui", "--parallel", 3, "--ctx-size", 1536, "--threads", 1, "--api-key", KEY)
    with serving(program, "--model", model, *ADDRESS, *options) as server:
        model.unlink()  # half a gigabyte, which the server has mapped
        yield server


@pytest.fixture(scope="module")
def transformers():
    need_module("fastapi")
    program = Path(sys.executable).with_name("transformers")
    options = ("--device", "cpu", "--dtype", "float32", "--max-model-len", 512)
    with serving(program, "serve", SMOL, *ADDRESS, *options) as server:
        yield server


@pytest.fixture(scope="module")
def scaffolding():
    models = ("--worker", SMOL, "--reward", SST2, "--device", "cpu", "--dtype", "float32")
    with serving(sys.executable, "-m", "scaffolding", "serve", *models, *ADDRESS, "--api-key", KEY) as server:
        yield server


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("SCAFFOLDING_API_KEY", KEY)


@pytest.fixture(params=["llama", "transformers", "scaffolding"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def greedy():
    """Twelve tokens of the story from transformers in this process, and the prompt's ids."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": STORY}], add_generation_prompt=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    prompt = inputs["input_ids"][0].tolist()
    tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, len(prompt) :]
    return [tokenizer.decode(token) for token in tokens], prompt


async def test_contract(server):
    await check_worker(connect(server.url))


async def test_a_vote_samples_and_counts(server):
    async with Scaffold(connect(server.url), retries=0) as scaffold:
        result = await scaffold.run(MajorityVote(n=4), STORY, sampling=Sampling(max_tokens=8, temperature=1), seed=1)
    assert (len(result.candidates), result.errors, result.usage.completion_tokens) == (4, (), 32)
    assert len({candidate.text for candidate in result.candidates}) > 1


async def test_a_greedy_beam_search_writes_what_the_model_would_in_one_go(server, greedy):
    tokens, prompt = greedy
    search = BeamSearch(n=2, branching=2, step=tokens[2], step_tokens=5)
    async with Scaffold(connect(server.url), lambda candidate: len(candidate.text), retries=0) as scaffold:
        result = await scaffold.run(search, STORY, sampling=Sampling(max_tokens=12, temperature=0))
    steps = spans(result, "generate")
    assert (result.text, result.errors) == ("".join(tokens), ())
    assert (steps[0].finish_reason, steps[0].prompt_tokens, steps[0].completion_tokens) == ("stop", len(prompt), 3)
    assert steps[2].prompt_tokens == len(prompt) + 3


async def test_raw_text_is_continued(server):
    async with connect(server.url) as worker:
        deltas = await pieces_of(worker, task(Prompt(text="one, two,"), prefix=" three,", temperature=0, max_tokens=3))
    assert (text_of(deltas), counts_of(deltas)[0]) == (" four, five", 6)


async def test_a_prompt_that_is_too_long(server):
    async with connect(server.url) as worker:
        for stream in (False, True):
            with pytest.raises(PromptError):
                await pieces_of(worker, task("sea " * 9000, stream=stream))


async def test_top_k_is_honoured(server, greedy):
    async with connect(server.url) as worker:
        deltas = await pieces_of(worker, task(STORY, temperature=2, top_k=1, max_tokens=4))
    assert text_of(deltas) == "".join(greedy[0][:4])


@pytest.mark.parametrize("server", ["llama", "scaffolding"], indirect=True)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("alternatives", [0, 2])
async def test_token_ids_and_logprobs(server, greedy, stream, alternatives):
    tokens, prompt = greedy
    options = {"temperature": 0, "max_tokens": 2, "logprobs": True, "top_logprobs": alternatives}
    async with connect(server.url) as worker:
        deltas = await pieces_of(worker, task(Prompt(token_ids=prompt), prefix=tokens[0], stream=stream, **options))
    assert [text for delta in deltas for text in delta.token_texts or ()] == tokens[1:3]
    tops = [(len(top), top[0][0]) for delta in deltas for top in delta.top_logprobs or ()]
    assert tops == [(2, token) for token in tokens[1:3] if alternatives]


@pytest.mark.parametrize("server", ["llama", "scaffolding"], indirect=True)
async def test_a_wrong_key(server):
    with pytest.raises(ConfigError, match="401"):
        async with OpenAIWorker(server.url, api_key="another-key") as worker:
            await pieces_of(worker, task())


async def test_llama_servers_slots_are_its_capacity(llama):
    async with OpenAIWorker(llama.url) as worker:
        assert (worker.capacity, worker.name) == (3, f"smol.gguf at {llama.url}/v1 (llama.cpp)")


async def test_our_server_computes_a_shared_prompt_once(scaffolding):
    async with Scaffold(connect(scaffolding.url)) as scaffold:
        prompt = "Whales sing to each other at night. " * 12 + "Why?"
        usage = (await scaffold.run(MajorityVote(n=8), prompt, sampling=Sampling(max_tokens=2))).usage
    length = usage.prompt_tokens // 8
    assert length > 100
    assert usage.prompt_tokens - usage.cached_tokens <= length + 8  # each sample may need its prompt's last token


async def test_our_server_continues_from_its_cache_and_scores(scaffolding):
    async with Scaffold(connect(scaffolding.url), connect(scaffolding.url, reward=True)) as scaffold:
        search, sampling = BeamSearch(n=4, branching=2, step=None, step_tokens=6), Sampling(max_tokens=18)
        result = await scaffold.run(search, "Tell me of a happy day.", sampling=sampling, seed=1)
    later = spans(result, "generate")[4:]
    assert len(later) == 8
    assert all(span.prompt_tokens - span.cached_tokens <= 1 for span in later)
    assert all(len(candidate.token_ids) == 18 for candidate in result.candidates)
    async with ClassifierWorker(SST2) as local:
        expected = await local.score(ScoreTask(candidate=Candidate(prompt="unread", text=result.text)))
    assert result.score == pytest.approx(expected.value, abs=1e-4)
    assert expected.tokens in [span.reward_tokens for span in spans(result, "score")]


async def test_contract_of_our_servers_reward(scaffolding):
    await check_worker(connect(scaffolding.url, reward=True))


def test_the_manuals_example(scaffolding):
    (block,) = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/backends.md").read_text(), re.MULTILINE | re.DOTALL)
    code = re.sub(r"http://\w+:8000", scaffolding.url, block).replace("max_tokens=256", "max_tokens=6")
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "cached_tokens=" in done.stdout, done.stderr
