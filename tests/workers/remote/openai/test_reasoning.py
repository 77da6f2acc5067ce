"""Thoughts, however a server sends them, and grammars that follow them."""

import asyncio
import json

import pytest

from scaffolding import Message, Prompt, Sampling, Scaffold, ToolSpec
from scaffolding.controllers import MajorityVote, Sample
from scaffolding.reasoning.formats import FORMATS, THINK
from scaffolding.types.prompt import ToolCall
from scaffolding.workers import OpenAIWorker

from tests.support.reciter import save_reciter
from tests.support.scripts import run
from tests.support.templates import OPENS_THOUGHT, PLAIN
from tests.workers.remote.openai.test_continuation import ANSWER, THOUGHT, model
from tests.workers.remote.stub import exchange, piece, stub, task, text_of, whole
from tests.workers.remote.templated import templated

GUESS = "First try: \\boxed{12}. Wait"
FINISHED = f"{GUESS}, no.</think>{ANSWER}"
SCHEMA = {"type": "object", "properties": {"answer": {"type": "integer"}}, "required": ["answer"]}
JSON = '{"answer": 19}'


def asks_for_ok(body):
    return "OK" in body["messages"][0]["content"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "thought",
    [
        {"type": "thinking", "thinking": [{"type": "text", "text": "\\boxed{40}? No."}]},
        {"type": "thinking", "thinking": "\\boxed{40}? No."},
        {"type": "reasoning", "text": "\\boxed{40}? No."},
    ],
)
async def test_content_as_parts(thought, stream):
    final = {"type": "text", "text": "The answer is 42."}
    reply = [piece({"content": [thought]}), piece({"content": [final]}, "stop")]
    async with stub(lambda _: reply if stream else whole({"content": [thought, final]})) as server:
        result = await run(Sample(), OpenAIWorker(server.url, stream=stream))
    assert (result.answer, result.text) == ("42", "<think>\\boxed{40}? No.</think>The answer is 42.")


@pytest.mark.parametrize(("reason", "closed"), [("length", False), ("stop", True)])
@pytest.mark.parametrize("content", [None, ""])
async def test_a_parsed_thought_without_content_has_no_answer(reason, closed, content):
    async with stub(lambda _: whole({"reasoning": GUESS, "content": content}, reason)) as server:
        candidate = (await run(Sample(), OpenAIWorker(server.url))).candidate
    assert (candidate.answer, candidate.thought, candidate.thought_closed) == (None, GUESS, closed)


async def test_an_opener_that_the_server_left_in_the_thought_is_not_doubled():
    deltas, _ = await exchange(whole({"reasoning_content": "<think>Hmm", "content": "4"}), task())
    assert text_of(deltas) == "<think>Hmm</think>4"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("parses", [False, True])
@pytest.mark.parametrize("owner", ["vllm", "sglang"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "gemma4", "mistral_medium_3_5"])
async def test_a_whole_sample_answers_and_one_that_is_cut_off_in_its_thought_abstains(name, owner, parses, stream):
    template, format, _, turn = model(name)
    async with (
        templated(owner, template, turn, parser=format if parses else None) as server,
        Scaffold(OpenAIWorker(server.url, stream=stream)) as scaffold,
    ):
        finished = await scaffold.run(Sample(), "Q?")
        cut = await scaffold.run(Sample(), "Q?", sampling=Sampling(max_tokens=26))
    assert (finished.answer, finished.thought, finished.final_text) == ("19", THOUGHT.strip(), ANSWER)
    assert sum(map((finished.candidate.thought_opener + finished.text).count, {format.opener, THINK.opener})) == 1
    assert (cut.answer, cut.candidate.thought_closed, "\\boxed{12}" in cut.thought) == (None, False, True)
    assert len(server.bodies) == 2


@pytest.mark.parametrize("stop", [None, "\n\n"])
async def test_special_tags_stay_and_the_end_token_does_not(stop):
    turn = "[THINK]Perhaps \\boxed{17}. No.[/THINK]The answer is 19."
    async with templated("vllm", PLAIN, turn) as server:
        result = await run(lambda ctx, prompt: ctx.generate(prompt, stop=stop), OpenAIWorker(server.url))
    assert (result.answer, result.text) == ("19", turn)


async def test_trtllm_serve_keeps_special_tags_by_the_tokenizers_list(tmp_path):
    turn = "[THINK]Perhaps \\boxed{17}. No.[/THINK]The answer is 19."
    save_reciter(tmp_path, turn)
    async with templated("tensorrt_llm", PLAIN, turn) as server:
        result = await run(Sample(), OpenAIWorker(server.url, tokenizer=tmp_path))
    assert (result.answer, result.text) == ("19", turn)


async def test_an_empty_thought_behind_a_parser():
    async with templated("vllm", OPENS_THOUGHT, f"</think>{ANSWER}", parser=THINK) as server:
        result = await run(Sample(), OpenAIWorker(server.url))
    assert (result.answer, result.text) == ("19", f"</think>{ANSWER}")


async def test_raw_text_that_ends_in_an_opener():
    async with stub(lambda _: {"choices": [{"text": GUESS, "finish_reason": "length"}]}) as server:
        result = await run(Sample(), OpenAIWorker(server.url), prompt=Prompt(text="Q?\n<think>\n"))
    assert (result.answer, result.candidate.thought_opener) == (None, "<think>")


@pytest.mark.parametrize("parses", [False, True])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])
async def test_a_users_stop_string_skips_the_thought(name, parses):
    template, format, _, turn = model(name)
    async with templated("vllm", template, f"{turn}\n\nMore: 20.", parser=format if parses else None) as server:
        result = await run(Sample(), OpenAIWorker(server.url), sampling=Sampling(stop="\n\n"))
    assert (result.final_text, result.candidate.finish_reason) == (f"{ANSWER}\n\n", "stop")


async def test_with_thinking_off_the_server_matches_a_users_stop_string():
    async with templated("vllm", model("qwen3")[0], f"{ANSWER} More.") as server:
        result = await run(Sample(), OpenAIWorker(server.url), sampling=Sampling(stop=".", thinking=False))
    assert (result.text, server.bodies[0]["stop"]) == (ANSWER, ["."])


@pytest.mark.parametrize("closer", [each.closer for each in FORMATS[:4] if not each.header])
async def test_on_an_unknown_server_a_slower_sibling_shows_that_the_template_opened_the_thought(closer):
    async def answer(_):
        if len(server.bodies) < 3:
            return whole(GUESS, "length")
        await asyncio.sleep(0.05)
        return f"Hmm.{closer}{ANSWER}"

    async with stub(answer) as server:
        result = await run(MajorityVote(n=3), OpenAIWorker(server.url), sampling=Sampling(max_tokens=9))
    assert (result.answer, sorted(str(each.answer) for each in result.candidates)) == ("19", ["19", "None", "None"])
    assert len(server.bodies) == 3


@pytest.mark.parametrize(
    ("probed", "answer"),
    [
        ("They want OK.</think>OK", None),
        (whole("So they want", "length") | {"usage": {"completion_tokens": 256}}, None),
        ("OK", "12"),
    ],
)
async def test_if_every_sample_is_cut_off_one_probe_decides(probed, answer):
    async with (
        stub(lambda body: probed if asks_for_ok(body) else whole(GUESS, "length")) as server,
        Scaffold(OpenAIWorker(server.url)) as scaffold,
    ):
        results = [await scaffold.run(MajorityVote(n=4), question) for question in ("One?", "Two?")]
    assert [result.answer for result in results] == [answer, answer]
    assert [body["max_tokens"] for body in server.bodies if asks_for_ok(body)] == [256]


@pytest.mark.parametrize("reply", [whole(ANSWER), whole("Let me see 3", "length"), whole(f"<think>{GUESS}", "length")])
async def test_ordinary_samples_cost_no_probe(reply):
    async with stub(lambda _: reply) as server:
        await run(MajorityVote(n=4), OpenAIWorker(server.url))
    assert len(server.bodies) == 4


async def test_a_guessed_opener_does_not_swallow_a_reply_without_a_thought():
    replies = iter([FINISHED, ANSWER])
    async with stub(lambda _: next(replies)) as server, Scaffold(OpenAIWorker(server.url)) as scaffold:
        results = [await scaffold.run(Sample(), "Q?") for _ in range(2)]
    assert [(each.answer, each.thought) for each in results] == [("19", f"{GUESS}, no."), ("19", None)]


@pytest.mark.parametrize(("streams", "requests"), [(True, 3), (False, 1)])
async def test_on_an_unknown_server_a_users_stop_string_skips_a_thought_that_the_template_opened(streams, requests):
    def answer(body):
        words = ["Try 12.", " No.", "</think>", ANSWER, " More"]
        return [*map(piece, words), piece(None, "stop")] if streams and body.get("stream") else "".join(words)

    async with stub(answer) as server:
        result = await run(Sample(), OpenAIWorker(server.url), sampling=Sampling(stop="."))
    assert (result.answer, result.final_text, len(server.bodies)) == ("19", ANSWER, requests)


async def test_an_unknown_server_gets_a_thought_back_only_with_a_call_and_in_its_own_field():
    thinking = Message(role="assistant", content="<think>Hmm.</think>Four.")
    calling = thinking.model_copy(update={"tool_calls": (ToolCall(id="1", name="f", arguments="{}"),)})
    chat = Prompt([Message(role="user", content="Q?"), thinking, calling], tools=[ToolSpec("f")])
    reply = whole({"reasoning_content": "So.", "content": "4"})
    async with stub(lambda _: reply) as server, Scaffold(OpenAIWorker(server.url)) as scaffold:
        for _ in range(2):
            await scaffold.run(Sample(), chat)
    sent = [[(m["content"], m.get("reasoning_content")) for m in body["messages"][1:]] for body in server.bodies]
    assert sent == [[("Four.", None), ("Four.", None)], [("Four.", None), ("Four.", "Hmm.")]]


@pytest.mark.parametrize("parses", [False, True])
@pytest.mark.parametrize("owner", ["vllm", "sglang"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss"])
async def test_a_schema_holds_only_after_the_thought(name, owner, parses):
    template, format, prompt, turn = model(name)
    turn = turn.replace(ANSWER, JSON)
    async with (
        templated(owner, template, turn, parser=format if parses else None) as server,
        Scaffold(OpenAIWorker(server.url)) as scaffold,
    ):
        for _ in range(2):
            server.seen.clear()
            result = await scaffold.run(Sample(), "Q?", sampling=Sampling(json_schema=SCHEMA), kind="json:answer")
            assert (result.answer, result.thought, result.final_text) == ("19", THOUGHT.strip(), JSON)
    assert (len(server.seen), server.seen[-1]) == ((1, prompt) if parses else (2, prompt + turn.removesuffix(JSON)))


@pytest.mark.parametrize("limit", [10, 36])
async def test_the_thought_and_the_constrained_text_share_max_tokens(limit):
    async with templated("vllm", OPENS_THOUGHT, f"{THOUGHT}</think>{JSON}") as server:
        result = await run(Sample(), OpenAIWorker(server.url), sampling=Sampling(json_schema=SCHEMA, max_tokens=limit))
    assert (result.candidate.finish_reason, result.usage.completion_tokens) == ("length", limit)
    assert result.candidate.thought_closed == (limit == 36)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("field", ["content", "reasoning_content"])
async def test_json_in_place_of_the_thought_is_the_final_text(field, stream, tmp_path):
    save_reciter(tmp_path, "x", template=OPENS_THOUGHT)
    async with stub(lambda _: [piece({field: JSON}, "stop")] if stream else whole({field: JSON})) as server:
        worker = OpenAIWorker(server.url, tokenizer=tmp_path, stream=stream)
        result = await run(Sample(), worker, sampling=Sampling(json_schema=SCHEMA))
    assert (json.loads(result.text), result.candidate.thought_closed) == ({"answer": 19}, True)


async def test_a_forced_call_in_place_of_the_thought_leaves_none_open(tmp_path):
    save_reciter(tmp_path, "x", template=OPENS_THOUGHT)
    reply = whole({"tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]})
    async with stub(lambda _: reply, owner="vllm") as server:
        worker, prompt = OpenAIWorker(server.url, tokenizer=tmp_path), Prompt("Q?", tools=[ToolSpec("f")])
        result = await run(Sample(), worker, prompt=prompt, sampling=Sampling(tool_choice="f"))
    assert (len(result.candidate.tool_calls), result.candidate.thought_closed) == (1, True)


async def test_vllm_streams_the_logprob_of_a_tag_that_its_parser_holds_back():
    def event(token, delta, finish_reason=None):
        logprobs = {"content": [{"token": token, "logprob": -0.5}]}
        return {"choices": [{"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}]}

    def script(body):
        held_back = [event("<think>", {})] if body.get("return_token_ids") else []
        return [*held_back, event("Hm", {"reasoning": "Hm"}), event("4", {"content": "4"}, "stop")]

    async with stub(script) as server:
        worker = OpenAIWorker(server.url, profile="vllm")
        result = await run(Sample(), worker, sampling=Sampling(logprobs=True))
    assert (result.text, result.candidate.logprobs) == ("<think>Hm</think>4", (-0.5,) * 3)
