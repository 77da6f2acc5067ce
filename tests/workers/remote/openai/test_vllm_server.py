"""`OpenAIWorker` against vLLM's real server, on checkpoints that recite a fixed text under real chat templates.

vLLM needs a GPU, so these run only where VLLM_COMMAND says how to start it, and never in CI:

    VLLM_COMMAND="/path/to/vllm serve" pytest tests/workers/remote/openai/test_vllm_server.py
"""

import json
import os
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Literal

import pytest
from pydantic import BaseModel
from transformers import AutoTokenizer

from scaffolding import Budget, Candidate, ConfigError, Prompt, PromptTooLong, Sampling, Scaffold, ToolSpec
from scaffolding.controllers import BeamSearch, BudgetForcing, MajorityVote, Sample
from scaffolding.testing import check_worker
from scaffolding.workers import OpenAIWorker, connect
from scaffolding.workers.remote.client import HttpClient

from tests.support.reciter import save_reciter
from tests.support.servers import serving
from tests.support.templates import real_template

COMMAND = shlex.split(os.environ.get("VLLM_COMMAND", ""))
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not COMMAND, reason="it needs a GPU, and VLLM_COMMAND is not set")]

CONTEXT = 2048
# All servers share one GPU, so each gets a fixed cache instead of measuring the free memory.
FLAGS = f"""--host 127.0.0.1 --port {{port}} --max-model-len {CONTEXT} --dtype bfloat16 --enforce-eager
--max-num-seqs 32 --gpu-memory-utilization 0.05 --kv-cache-memory-bytes 50000000""".split()

QUESTION = "What is 6 + 13?"
CALLING = "Use the tool!"  # After a prompt that ends like this one, the models call a tool.
GUESS = "First try: \\boxed{12}. Wait"
THOUGHT = f"{GUESS}, that is wrong.\n\nSTOP and count again."
ENDINGS = {"So": 19, "Thus": 19, "Hence": 19, "Maybe": 17}  # equally likely
FINALS = [f"Adding them up.\n\n{word} \\boxed{{{number}}}. STOP That is all." for word, number in ENDINGS.items()]


class Sum(BaseModel, extra="forbid"):
    total: Literal[19, 17]


class Addend(BaseModel, extra="forbid"):
    a: Literal[6]


@dataclass(frozen=True)
class Model:
    template: str
    parsers: str = ""  # the flags that make the server take thoughts and tool calls out of the text
    opener: str = "<think>\n"
    closer: str = "\n</think>\n\n"
    template_opens: bool = False
    call: str = '<tool_call>\n{"name": "add", "arguments": {"a": 6}}\n</tool_call>'
    eos: str = "<|im_end|>"
    added: tuple[str, ...] = ("<think>", "</think>", "<tool_call>", "</tool_call>")
    flags: str = ""
    top_k: int = 20

    def turn(self, final, thought=THOUGHT):
        return f"{self.opener}{thought}{self.closer}{final}" if self.opener else final

    def written(self, text):
        """The part of a turn that the model writes, as opposed to the template."""
        return text.removeprefix(self.opener) if self.template_opens else text


MODELS = {
    "qwen3": Model("qwen3", "--reasoning-parser qwen3 --tool-call-parser hermes"),
    "qwen3.5": Model(
        "qwen3_5_think",
        "--reasoning-parser qwen3 --tool-call-parser qwen3_coder",
        template_opens=True,
        call="<tool_call>\n<function=add>\n<parameter=a>\n6\n</parameter>\n</function>\n</tool_call>",
    ),
    # Its tags are special tokens, and it thinks only if the operator or the request switches that on.
    "gemma4": Model(
        "gemma4_v10",
        "--reasoning-parser gemma4 --tool-call-parser gemma4",
        opener="<|channel>thought\n",
        closer="\n<channel|>",
        call="<|tool_call>call:add{a:6}<tool_call|>",
        eos="<turn|>",
        added=("thought",),
        flags="""--default-chat-template-kwargs '{"enable_thinking": true}'""",
    ),
    # It does not think, and its generation_config.json would make all samples alike.
    "qwen2.5": Model("qwen2_5", opener="", closer="", added=(), top_k=1),
}
PARSED = [f"{name}+parsers" for name, model in MODELS.items() if model.parsers]
ALL = [*MODELS, *PARSED]
THINKING = [name for name in ALL if name != "qwen2.5"]


def on(names):
    return pytest.mark.parametrize("served", names, indirect=True)


def rendered(tokenizer, question):
    chat = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False, enable_thinking=True)


def save(folder, model):
    """Save the checkpoint, and return its tokenizer."""
    texts = [model.turn(final) for final in FINALS]
    generation = {"do_sample": True, "temperature": 0.6, "top_p": 0.95, "top_k": model.top_k}
    options = {"template": real_template(model.template), "eos": model.eos, "added": model.added}
    tokenizer = AutoTokenizer.from_pretrained(save_reciter(folder, *texts, **options))
    cue = tokenizer.decode(tokenizer.encode(rendered(tokenizer, CALLING))[-16:])
    # The grammar of a forced call allows no blank line after the thought.
    after = {cue: model.written(model.turn("", "A tool can do it.").rstrip() + model.call)}
    save_reciter(folder, *texts, after=after, context=CONTEXT, generation=generation, **options)
    return AutoTokenizer.from_pretrained(folder)


@dataclass
class Served:
    url: str
    model: Model
    tokenizer: object
    parses: bool

    async def run(self, controller, prompt=QUESTION, *, reward=None, budget=None, stream=False, **sampling):
        async with Scaffold(OpenAIWorker(self.url, stream=stream), reward) as scaffold:
            result = await scaffold.run(controller, prompt, sampling=Sampling(**sampling), budget=budget, seed=1)
        assert result.errors == ()
        return result

    def check_whole(self, candidate):
        assert candidate.final_text in FINALS
        assert candidate.thought == (THOUGHT if self.model.opener else None)
        assert candidate.finish_reason == "end"


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """A server takes a minute or two to start, so all of them start at once."""
    folders = {name: tmp_path_factory.mktemp("checkpoint") for name in MODELS}
    tokenizers = {name: save(folders[name], model) for name, model in MODELS.items()}

    def start(variant):
        name, _, parsed = variant.partition("+")
        model = MODELS[name]
        flags = shlex.split(f"{model.flags} {model.parsers} --enable-auto-tool-choice" if parsed else model.flags)
        server = stack.enter_context(serving(*COMMAND, folders[name], *FLAGS, *flags, seconds=400))
        return Served(server.url, model, tokenizers[name], bool(parsed))

    with ExitStack() as stack, ThreadPoolExecutor(len(ALL)) as pool:
        yield {variant: pool.submit(start, variant) for variant in ALL}


@pytest.fixture
def served(servers, request):
    return servers[request.param].result()


@pytest.fixture(params=["render", "tokenize"], autouse=True)
def route_for_prompts(request, monkeypatch):
    """Later releases serve the render route only on request, and the worker must then do with /tokenize."""
    if request.param == "tokenize":
        post = HttpClient.post

        def without_render(client, route, *args, **options):
            return post(client, route.replace("/render", "/absent"), *args, **options)

        monkeypatch.setattr(HttpClient, "post", without_render)


@on(ALL)
async def test_contract(served):
    worker = connect(served.url)
    await check_worker(worker)
    assert worker.name.endswith("(vllm)") and worker.capabilities.continuation


@on(ALL)
@pytest.mark.parametrize("stream", [False, True])
async def test_a_vote_with_default_settings_in_a_small_context(served, stream):
    result = await served.run(MajorityVote(n=32), stream=stream)
    for candidate in result.candidates:
        served.check_whole(candidate)
    assert {candidate.answer for candidate in result.candidates} == {"19", "17"}
    assert (result.answer, result.cut_off, len(result.candidates)) == ("19", 0, 32)


@on(ALL)
async def test_a_beam_search_follows_its_reward_through_exact_steps(served):
    scored = []

    def prefers_the_rare_ending(candidate):
        scored.append(candidate.text)
        return float("Maybe" in candidate.text)

    result = await served.run(BeamSearch(n=24), reward=prefers_the_rare_ending)
    turns = [served.model.written(served.model.turn(final)) for final in FINALS]
    assert (result.answer, result.text) == ("17", turns[-1])
    steps = {turn[: at + 2] for turn in turns for at in range(len(turn)) if turn.startswith("\n\n", at)}
    assert steps <= set(scored) <= {*steps, *turns}


@on(ALL)
@pytest.mark.parametrize("steps", [{}, {"step": None, "step_tokens": 7}], ids=["paragraphs", "tokens"])
async def test_a_beam_search_by_log_probabilities(served, steps):
    result = await served.run(BeamSearch(n=4, **steps))
    served.check_whole(result.candidate)
    assert result.scored_by == "logprobs" and len(result.candidate.logprobs) == result.candidate.tokens


@on(THINKING)
@pytest.mark.parametrize("so_far", [GUESS, THOUGHT + "\n"], ids=["inside", "at its end"])
async def test_a_thought_is_continued_from_exactly_transformers_tokens(served, so_far):
    import aiohttp
    from aiohttp import test_utils, web

    prefix, seen = served.model.written(served.model.opener + so_far), []

    async def forward(request):
        """Pass a request on, and have the server say which tokens the model saw."""
        body = await request.json() if request.can_read_body else None
        url = served.url + request.path
        if request.path.endswith("completions"):
            async with session.post(
                url, json=body | {"return_token_ids": True, "stream_options": None, "stream": False}
            ) as echo:
                reply = await echo.json()
                seen.append(reply.get("prompt_token_ids") or reply["choices"][0]["prompt_token_ids"])
        async with session.request(request.method, url, json=body) as answer:
            return web.Response(body=await answer.read(), status=answer.status, content_type=answer.content_type)

    async with aiohttp.ClientSession() as session, test_utils.RawTestServer(forward) as proxy:
        through = replace(served, url=str(proxy.make_url("")))
        result = await through.run(Sample(), Candidate(prompt=QUESTION, text=prefix))
    assert seen[-1] == served.tokenizer.encode(rendered(served.tokenizer, QUESTION) + prefix, add_special_tokens=False)
    assert result.text in [served.model.written(served.model.turn(final)) for final in FINALS]
    served.check_whole(result.candidate)


@on(THINKING)
@pytest.mark.parametrize("stream", [False, True])
async def test_a_sample_cut_off_after_a_guess_abstains_and_can_be_continued(served, stream):
    result = await served.run(MajorityVote(n=3), max_tokens=40, stream=stream)
    assert (result.answer, result.cut_off, result.final_text) == (None, 3, "")
    assert result.thought.startswith(GUESS) and not result.candidate.thought_closed
    resumed = await served.run(Sample(), result.candidates[0])
    served.check_whole(resumed.candidate)
    assert resumed.text in [served.model.written(served.model.turn(final)) for final in FINALS]


@on(ALL)
async def test_thinking_off(served):
    result = await served.run(Sample(), thinking=False)
    assert result.text in FINALS and result.thought is None
    searched = await served.run(BeamSearch(n=2), thinking=False)
    assert searched.text in FINALS and searched.thought is None


@on(PARSED)
async def test_an_effort_that_the_template_would_ignore_is_refused(served):
    with pytest.raises(ConfigError, match="reasoning_effort"):
        await served.run(Sample(), reasoning_effort="low")


@on(THINKING)
async def test_chat_template_kwargs(served):
    result = await served.run(Sample(), chat_template_kwargs={"enable_thinking": False})
    assert result.text in FINALS and result.thought is None


@on(ALL)
@pytest.mark.parametrize("stop", [["STOP"], ["q1", "q2", "q3", "q4", "STOP"]], ids=["one", "five"])
async def test_a_users_stop_string_skips_the_thought(served, stop):
    result = await served.run(Sample(), stop=stop)
    assert f"{result.final_text} That is all." in FINALS
    assert result.candidate.finish_reason == "stop" and result.answer in ("19", "17")


@on(THINKING)
async def test_budget_forcing_stops_at_the_thoughts_end_and_goes_on(served):
    result = await served.run(BudgetForcing(waits=0), max_tokens=400)
    served.check_whole(result.candidate)


@on(ALL)
async def test_a_vote_under_a_token_budget(served):
    result = await served.run(MajorityVote(n=8), budget=Budget(tokens=4000))
    assert len(result.candidates) == 8 and result.usage.completion_tokens <= 4000
    for candidate in result.candidates:
        served.check_whole(candidate)


@on(ALL)
@pytest.mark.parametrize("limit", [{}, {"max_tokens": 100}, {"max_tokens": 100_000}], ids=["unset", "small", "large"])
@pytest.mark.parametrize("prefix", ["", "So"], ids=["new", "continued"])
async def test_a_sample_stops_where_the_context_ends(served, limit, prefix):
    spare = CONTEXT - len(served.tokenizer.encode(rendered(served.tokenizer, "") + prefix))
    result = await served.run(Sample(), Candidate(prompt="x" * (spare - 10), text=prefix), **limit)
    assert (result.usage.completion_tokens, result.cut_off) == (10, 1)


@on(ALL)
@pytest.mark.parametrize(
    "prompt", ["x" * CONTEXT, "x" * 200_000, Prompt(text="x" * CONTEXT)], ids=["chat", "huge", "raw"]
)
async def test_a_prompt_past_the_context(served, prompt):
    with pytest.raises(PromptTooLong):
        await served.run(MajorityVote(n=2), prompt)


@on(ALL)
async def test_raw_prompts(served):
    text = rendered(served.tokenizer, QUESTION)
    for prompt in Prompt(text=text), Prompt(token_ids=served.tokenizer.encode(text)):
        served.check_whole((await served.run(Sample(), prompt)).candidate)


@on(ALL)
@pytest.mark.parametrize("stream", [False, True])
async def test_a_schema_holds_after_the_thought(served, stream):
    result = await served.run(Sample(), json_schema=Sum, temperature=0, stream=stream)
    assert Sum.model_validate_json(result.final_text) and result.candidate.finish_reason == "end"
    if served.parses:
        assert result.thought == THOUGHT


@on(ALL)
async def test_a_regex_holds_after_the_thought(served):
    result = await served.run(Sample(), regex="1[79]")
    assert result.final_text in ("17", "19") and result.answer == result.final_text
    if served.parses:
        assert result.thought == THOUGHT


@on(PARSED)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("choice", ["auto", "required", "add"])
async def test_a_tool_call_after_a_thought_and_the_turn_after_it(served, choice, stream):
    prompt = Prompt(CALLING, tools=[ToolSpec("add", "Adds.", Addend)])
    turn = (await served.run(Sample(), prompt, tool_choice=choice, temperature=0, stream=stream)).candidate
    (call,) = turn.tool_calls
    assert (call.name, json.loads(call.arguments), turn.finish_reason) == ("add", {"a": 6}, "tool")
    assert (turn.thought, turn.final_text) == ("A tool can do it.", "")
    answer = await served.run(Sample(), turn.reply("19", role="tool", tool_call_id=call.id), stream=stream)
    assert answer.final_text in FINALS


@on(["qwen3"])
async def test_tools_on_a_server_without_a_parser_are_refused(served):
    with pytest.raises(ConfigError, match="tool-call-parser"):
        await served.run(Sample(), Prompt(CALLING, tools=[ToolSpec("add")]))
