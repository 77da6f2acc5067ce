"""Checkpoints that recite a thought and an answer, behind real llama-server, Ollama and transformers serve."""

import json
import sys
from pathlib import Path

import pytest

from scaffolding import Prompt, Sampling, Scaffold
from scaffolding.controllers import BeamSearch, Sample
from scaffolding.testing import check_worker
from scaffolding.workers import OpenAIWorker

from tests.support import need_module
from tests.support.reciter import save_reciter
from tests.support.scripts import run, spans
from tests.support.servers import serving
from tests.support.templates import PLAIN, real_template
from tests.workers.remote.openai.programs import ADDRESS, llama_server, ollama_serving
from tests.workers.remote.stub import counts_of, pieces_of, task

pytestmark = pytest.mark.slow
THOUGHT, JSON = "Hmm, \\boxed{12}?\n\nWait, no.\n\n", '{"answer": 19}'
SCHEMA = {"type": "object", "properties": {"answer": {"type": "integer"}}, "required": ["answer"]}
MISTRAL = "[THINK]Perhaps \\boxed{17}.\n\nNo.[/THINK]The answer is 19."
# Ollama takes a template that shows `.Thinking` between two tags for that of a model that thinks.
GO_TEMPLATE = """{{- range .Messages }}<|im_start|>{{ .Role }}
{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
<think>
{{ if and $.IsThinkSet (not $.Think) }}
</think>

{{ end }}"""


def as_gguf(folder, **options):
    need_module("gguf")
    from tests.workers.remote.openai.gguf_export import convert

    convert(folder, folder / "model.gguf", **options)
    return folder / "model.gguf"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Its template opens the thought, unless thinking is off."""
    options = {"template": real_template("qwen3_5_think"), "added": ["<think>", "</think>"], "eos": "<|im_end|>"}
    return save_reciter(
        tmp_path_factory.mktemp("thinker"), f"{THOUGHT}</think>{JSON}", after={"</think>\n\n": JSON}, **options
    )


@pytest.fixture(scope="module", params=["llama.cpp", "llama.cpp without parser", "ollama", "transformers"])
def server(request, checkpoint, tmp_path_factory):
    if request.param == "ollama":
        with ollama_serving(tmp_path_factory.mktemp("ollama")) as server:
            server.create("thinker", f'FROM {as_gguf(checkpoint)}\nTEMPLATE """{GO_TEMPLATE}"""')
            yield server
        return
    if request.param == "transformers":
        need_module("fastapi")
        command = Path(sys.executable).with_name("transformers"), "serve", checkpoint, *ADDRESS, "--device", "cpu"
    else:
        command = (
            *llama_server(as_gguf(checkpoint)),
            "--reasoning-format",
            "none" if "without" in request.param else "auto",
        )
    with serving(*command) as server:
        yield server


async def test_contract(server):
    await check_worker(OpenAIWorker(server.url))


@pytest.mark.parametrize("stream", [False, True])
async def test_a_sample_answers_unless_it_is_cut_off_in_its_thought(server, stream):
    async with Scaffold(worker := OpenAIWorker(server.url, stream=stream)) as scaffold:
        finished = await scaffold.run(Sample(), "Q?", kind="json:answer")
        cut = await scaffold.run(Sample(), "Q?", sampling=Sampling(max_tokens=22))
    assert (worker.capabilities.thinks, finished.answer, finished.thought) == (True, "19", THOUGHT.strip())
    assert (cut.answer, "\\boxed{12}" in cut.thought) == (None, True)


async def test_thinking_off(server):
    result = await run(Sample(), OpenAIWorker(server.url), sampling=Sampling(thinking=False))
    assert (result.text, result.thought) == (JSON, None)


async def test_a_users_stop_string_skips_the_thought(server):
    result = await run(Sample(), OpenAIWorker(server.url), sampling=Sampling(stop=" "))
    assert (result.final_text, result.candidate.finish_reason) == ('{"answer": ', "stop")


async def test_a_search_writes_the_turn_as_the_model_would_in_one_go(server):
    result = await run(BeamSearch(n=1, branching=1), OpenAIWorker(server.url), reward=lambda _: 1.0, kind="json:answer")
    assert (result.text, result.answer, len(spans(result, "generate"))) == (f"{THOUGHT}</think>{JSON}", "19", 3)


async def test_a_schema_holds_only_after_the_thought(server):
    async with Scaffold(worker := OpenAIWorker(server.url)) as scaffold:
        if "json_schema" not in worker.capabilities.sampling:
            pytest.skip("it has no grammars")
        result = await scaffold.run(Sample(), "Q?", sampling=Sampling(json_schema=SCHEMA, max_tokens=200))
    assert (result.thought, json.loads(result.final_text)) == (THOUGHT.strip(), {"answer": 19})


@pytest.mark.parametrize("server", ["ollama"], indirect=True)
async def test_ollama_takes_earlier_thoughts_and_calls(server):
    earlier = {
        "role": "assistant",
        "content": "<think>Hmm.</think>",
        "tool_calls": [{"id": "1", "name": "f", "arguments": "{}"}],
    }
    chat = [{"role": "user", "content": "Q?"}, earlier, {"role": "tool", "content": "4", "tool_call_id": "1"}]
    async with OpenAIWorker(server.url) as worker:
        with_thought = counts_of(await pieces_of(worker, task(Prompt(chat), max_tokens=1)))[0]
        earlier["content"] = ""
        without = counts_of(await pieces_of(worker, task(Prompt(chat), max_tokens=1)))[0]
    assert with_thought - without == len("Hmm.") + 2


async def test_llama_server_keeps_special_tags_and_adds_one_bos_token(tmp_path):
    model = as_gguf(save_reciter(tmp_path, MISTRAL, template=PLAIN), adds_bos=True)
    with serving(*llama_server(model)) as server:
        async with Scaffold(OpenAIWorker(server.url), lambda _: 1.0) as scaffold:
            whole, search = [await scaffold.run(each, "Q?") for each in (Sample(), BeamSearch(n=1, branching=1))]
            raw = [
                await scaffold.run(Sample(), Prompt(text=text), sampling=Sampling(max_tokens=1))
                for text in ("<s>Q", "Q")
            ]
    assert [(each.text, each.answer) for each in (whole, search)] == [(MISTRAL, "19")] * 2
    assert [each.usage.prompt_tokens for each in raw] == [2, 2]
