"""Tools and grammars in each server's dialect."""

import pytest

from scaffolding import ConfigError, Message, Prompt, Sampling, Scaffold, ToolCall, ToolSpec, WorkerError
from scaffolding.controllers import BeamSearch, MajorityVote
from scaffolding.workers import OpenAIWorker

from tests.workers.remote.stub import counts_of, exchange, piece, refusal, stub, task, text_of, whole

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
CLOSED = SCHEMA | {"required": ["a"], "additionalProperties": False}
OFFERING = Prompt("Q?", tools=[ToolSpec("add", "Adds.", SCHEMA), ToolSpec("sub")])
ADD = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": SCHEMA}}
SHAPES = {"response_format", "json_schema", "regex", "structured_outputs", "tools", "tool_choice"}


def called(name="add", arguments='{"a": 1}', **fields):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}, **fields}]}


def standard(schema):
    return {"type": "json_schema", "json_schema": {"name": "response", "schema": schema, "strict": True}}


def shape_of(body):
    return {name: body[name] for name in body.keys() & SHAPES}


@pytest.mark.parametrize(
    ("profile", "options", "fields"),
    [
        ("generic", {"json_schema": SCHEMA}, {"response_format": standard(SCHEMA)}),
        ("ollama", {"json_schema": SCHEMA}, {"response_format": standard(SCHEMA)}),
        ("openai", {"json_schema": SCHEMA}, {"response_format": standard(CLOSED)}),
        ("openai", {"json_schema": {"type": "object"}}, {"response_format": {"type": "json_object"}}),
        ("vllm", {"json_schema": SCHEMA}, {"response_format": standard(SCHEMA)}),
        ("vllm", {"regex": "a+"}, {"structured_outputs": {"regex": "a+"}}),
        ("sglang", {"regex": "a+"}, {"regex": "a+"}),
    ],
)
async def test_a_grammar(profile, options, fields):
    _, body = await exchange(whole("{}"), task(**options), profile=profile)
    assert shape_of(body) == fields


async def test_trtllm_serve_is_asked_once_whether_it_has_grammars():
    def script(body):
        if "prompt" in body:
            return {"choices": [{"text": str(body["response_format"]["schema"]["enum"][0]) if obeys else " there"}]}
        return "a"

    for obeys in (True, False):
        async with stub(script, owner="tensorrt_llm") as server, Scaffold(OpenAIWorker(server.url)) as scaffold:
            run = scaffold.run(MajorityVote(n=3), "Q", sampling=Sampling(regex="a+"))
            if obeys:
                await run
            else:
                with pytest.raises(ConfigError, match="guided_decoding_backend"):
                    await run
        sent = [body["response_format"] for body in server.bodies[1:]]
        assert sent == [{"type": "regex", "regex": "a+"}] * 3 * obeys


@pytest.mark.parametrize(
    ("profile", "controller", "prompt", "options", "words"),
    [
        ("transformers", MajorityVote(), "Q", {"json_schema": SCHEMA}, "option json_schema"),
        ("transformers", MajorityVote(), OFFERING, {}, "cannot call tools"),
        *((name, MajorityVote(), "Q", {"regex": "a"}, "option regex") for name in ("openai", "ollama", "generic")),
        ("ollama", MajorityVote(), OFFERING, {"tool_choice": "required"}, "does not enforce tool_choice"),
        ("trtllm", MajorityVote(), OFFERING, {"tool_choice": "add"}, "does not enforce tool_choice"),
        ("vllm", MajorityVote(), OFFERING, {"json_schema": SCHEMA}, "never calls a tool"),
        ("vllm", BeamSearch(n=4), "Q", {"regex": "a"}, "would start again"),
        ("openai", MajorityVote(), Prompt(text="Q"), {"json_schema": SCHEMA}, "chats only"),
    ],
)
async def test_refusals_come_before_any_request(profile, controller, prompt, options, words):
    async with stub(None) as server, Scaffold(OpenAIWorker(server.url, profile=profile)) as scaffold:
        with pytest.raises(ConfigError, match=words):
            await scaffold.run(controller, prompt, sampling=Sampling(**options))
    assert server.bodies == []


async def test_tools_and_earlier_calls_are_sent():
    calls = [ToolCall(id="1", name="add", arguments='{"a": 1}'), ToolCall(id="2", name="add", arguments="{oops")]
    turns = [Message(role="assistant", content="", tool_calls=calls, token_ids=[4])]
    turns += [Message(role="tool", content="2", tool_call_id="1")]
    prompt = Prompt([*OFFERING.messages, *turns], tools=OFFERING.tools[:1])
    _, body = await exchange(whole(called()), task(prompt, tool_choice="add"))
    assert shape_of(body) == {"tools": [ADD], "tool_choice": {"type": "function", "function": {"name": "add"}}}
    _, assistant, result = body["messages"]
    assert [call["function"]["arguments"] for call in assistant["tool_calls"]] == ['{"a": 1}', '{"malformed": "{oops"}']
    assert ("token_ids" in assistant, result) == (False, {"role": "tool", "content": "2", "tool_call_id": "1"})


async def test_a_server_without_tool_choice_is_not_shown_tools_that_it_must_not_call():
    _, body = await exchange(whole("x"), task(OFFERING, tool_choice="none"), profile="ollama")
    assert shape_of(body) == {}


@pytest.mark.parametrize(
    "reply",
    [
        whole({"tool_calls": called(id="x")["tool_calls"] + called("sub", "", id="x")["tool_calls"]}, "stop"),
        [
            piece(called(arguments="", index=0, id="x")),
            piece(called("sub", "{", index=1, id="y")),
            piece(called(None, '{"a"', index=0)),
            piece(called("add", ": 1}", index=0, id="x")),
            piece(called(None, "}", index=1, id="z"), "tool_calls"),
        ],
        [piece(called(arguments={"a": 1}, index=0, id="x")), piece(called("sub", "{}", index=0), "stop")],
    ],
    ids=["whole", "interleaved", "one index"],
)
async def test_calls_are_put_together(reply):
    (*_, last), _ = await exchange(reply, task(OFFERING, stream=isinstance(reply, list)))
    assert [(call.name, call.arguments) for call in last.tool_calls] == [("add", '{"a": 1}'), ("sub", "{}")]
    first, second = (call.id for call in last.tool_calls)
    assert (last.finish_reason, first, second not in ("", "x")) == ("tool", "x", True)


async def test_reasoning_ends_at_a_call_and_a_cut_call_is_dropped_but_counted():
    reply = [piece({"reasoning_content": "Hm"}), piece(called(arguments='{"a', index=0), "length")]
    deltas, _ = await exchange(reply, task(OFFERING, stream=True))
    assert (text_of(deltas), counts_of(deltas)[2]) == ("<think>Hm</think>", 2)
    assert (deltas[-1].finish_reason, deltas[-1].tool_calls) == ("length", ())


@pytest.mark.parametrize(
    ("reply", "asked"),
    [
        (whole("Gladly!"), task(json_schema=SCHEMA)),
        (whole("Gladly!"), task(OFFERING, tool_choice="required")),
        (whole(called("sub")), task(OFFERING, tool_choice="add")),
        (whole(called()), task(OFFERING, tool_choice="none")),
    ],
)
async def test_a_reply_that_ignores_an_option_is_a_failure(reply, asked):
    with pytest.raises(WorkerError, match="ignore"):
        await exchange(reply, asked)


@pytest.mark.parametrize(("message", "error"), [("Unsupported JSON schema", ConfigError), ("Flagged", WorkerError)])
async def test_a_refused_schema_ends_the_run(message, error):
    with pytest.raises(error, match=message):
        await exchange(refusal(400, message), task(json_schema=SCHEMA))


async def test_a_single_call_is_asked_for_and_a_cut_off_turn_keeps_its_earlier_calls():
    calls = [{"id": str(at), "function": {"name": "f", "arguments": text}} for at, text in enumerate(["{}", '{"a'])]
    asked = task(Prompt("Q?", tools=[ToolSpec("f")]), parallel_tool_calls=False)
    (delta,), body = await exchange(whole({"tool_calls": calls}, "length"), asked)
    assert (body["parallel_tool_calls"], delta.finish_reason) == (False, "length")
    assert [call.id for call in delta.tool_calls] == ["0"]
