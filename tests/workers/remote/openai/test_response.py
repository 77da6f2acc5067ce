"""Replies and streams, in every shape that servers send."""

import asyncio
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scaffolding import ConfigError, Outage, Prompt, PromptTooLong, SampleRejected, WorkerError, WorkerUnavailable
from scaffolding.workers import OpenAIWorker
from scaffolding.workers.remote.errors import BadRequest, ServerError
from scaffolding.workers.remote.openai.profiles import PROFILES
from scaffolding.workers.remote.openai.protocol.response import ResponseParser
from scaffolding.workers.remote.sse import EventParser

from tests.support import until
from tests.support.scripts import forever
from tests.workers.remote.stub import counts_of, encoded, exchange, piece, pieces_of, stub, task, text_of, used, whole

STEP = {"stop": "\n\n", "stop_in_thought": "\n\n"}
DONE = b"data: [DONE]\n\n"


@pytest.mark.parametrize("ending", [[DONE], [], [DONE, forever]], ids=["done", "no done", "left open"])
async def test_a_stream_is_emitted_as_it_comes(ending):
    events = [piece({"role": "assistant"}), piece("a"), b": alive\n\n", piece("b"), piece(None, "length"), used(9, 3)]
    deltas, _ = await exchange([*events, *ending], task(stream=True))
    assert [delta.text for delta in deltas if delta.text] == ["a", "b"]
    assert (counts_of(deltas), deltas[-1].finish_reason) == ((9, 0, 3), "length")


async def test_characters_split_across_reads_and_a_last_event_without_its_blank_line():
    data = encoded(piece("π😀\u2028é", "stop")).rstrip()
    deltas, _ = await exchange([bytes([byte]) for byte in data], task(stream=True))
    assert text_of(deltas) == "π😀\u2028é"


@given(st.lists(st.text("aπ😀:", min_size=1), max_size=5), st.sampled_from(["\n", "\r\n"]), st.integers(1, 9))
def test_events_do_not_depend_on_how_bytes_arrive(texts, newline, size):
    data = "".join(f"event: x\n: note\ndata: {text}\ndata:more\n\n" for text in texts).replace("\n", newline).encode()
    parser = EventParser()
    events = [event for start in range(0, len(data), size) for event in parser.feed(data[start : start + size])]
    assert (events, parser.pending) == ([f"{text}\nmore".encode() for text in texts], 0)


@given(st.lists(st.text("ab", max_size=3), max_size=8), st.lists(st.text("ab", min_size=1, max_size=4), min_size=1))
def test_text_ends_at_the_first_stop_string_however_it_is_split(texts, stops):
    deltas, text = [], "".join(texts)
    reply = ResponseParser(task(stream=True, stop=stops), PROFILES["generic"], deltas.append, "w", streamed=True)
    any(map(reply.feed, [*map(piece, texts), piece(None, "stop")]))
    deltas.append(reply.finish())
    end = next((end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))), None)
    assert (text_of(deltas), deltas[-1].finish_reason) == (text[:end], "end" if end is None else "stop")


async def test_a_stop_string_matched_here_hangs_up():
    events = [piece("one\n"), piece("\ntwo"), forever]
    async with stub(lambda _: events) as server, OpenAIWorker(server.url) as worker:
        (delta,) = await pieces_of(worker, task(stop="\n\n"))
        await until(lambda: server.in_flight == 0)
    assert (delta.text, delta.finish_reason, delta.completion_tokens) == ("one\n\n", "stop", 2)
    assert "stop" not in server.bodies[0]


@pytest.mark.parametrize(
    ("owner", "reply", "prefix", "expected"),
    [
        ("vllm", whole("a\n\n", stop_reason="\n\n"), "", ("a\n\n", "stop")),
        ("vllm", whole("a", stop_reason="\n\n"), "", ("a\n\n", "stop")),
        ("vllm", whole("\n", stop_reason="\n\n"), "a\n", ("\n", "stop")),
        ("vllm", whole("a", stop_reason=128009), "", ("a", "end")),
        ("sglang", whole("a\n\n1", matched_stop="\n\n"), "", ("a\n\n", "stop")),
        ("sglang", whole("a", matched_stop="\n\n"), "", ("a\n\n", "stop")),
    ],
)
async def test_a_stop_string_matched_by_the_server(owner, reply, prefix, expected):
    (delta,), body = await exchange(reply, task(Prompt(text="Q"), prefix=prefix, **STEP), owner=owner)
    assert (delta.text, delta.finish_reason) == expected
    assert body["stop"] == ["\n\n"]


@pytest.mark.parametrize(
    ("message", "text"),
    [
        ({"content": None}, ""),
        ({"content": None, "refusal": "No."}, "No."),
        ({"content": "4", "reasoning_content": "Is it 5?"}, "<think>Is it 5?</think>4"),
        ({"content": "4", "reasoning": "Is it 5?", "reasoning_content": None}, "<think>Is it 5?</think>4"),
        ({"content": None, "reasoning": "Is it 5?"}, "<think>Is it 5?</think>"),
    ],
)
async def test_null_content_and_reasoning(message, text):
    deltas, _ = await exchange(whole(message), task())
    assert text_of(deltas) == text


async def test_streamed_reasoning_is_opened_and_closed_once():
    events = [piece({"reasoning": "a"}), piece({"reasoning": "b", "content": ""}), piece("c"), piece("d", "stop")]
    deltas, _ = await exchange(events, task(stream=True), owner="vllm")
    assert text_of(deltas) == "<think>ab</think>cd"


@pytest.mark.parametrize(
    ("ending", "error", "message"),
    [
        ({"error": {"message": "GPU fell off", "code": 500}}, ServerError, "GPU fell off"),
        ({"error": "GPU fell off"}, ServerError, "GPU fell off"),
        ({"object": "error", "message": "bad grammar", "code": 400}, BadRequest, "bad grammar"),
        ({"error": {"message": "maximum context length is 8", "code": 400}}, PromptTooLong, "is 8"),
        (DONE, Outage, "broke off"),
        (b"", Outage, "broke off"),
        (piece(None, "abort"), Outage, "abort"),
        (piece(None, "insufficient_system_resource"), Outage, "insufficient_system_resource"),
        (piece(None, "network_error"), WorkerUnavailable, "network_error"),
        (piece(None, "content_filter"), SampleRejected, "content filter"),
        (b"data: <html>\n\n", WorkerUnavailable, "other than JSON"),
    ],
)
async def test_half_an_answer_is_an_error_and_its_tokens_count(ending, error, message):
    deltas = []
    async with stub(lambda _: [piece("4"), ending]) as server, OpenAIWorker(server.url, stream=True) as worker:
        with pytest.raises(error, match=message) as caught:
            await worker.generate(task(), deltas.append)
    assert (type(caught.value), counts_of(deltas)) == (error, (0, 0, 1))


async def test_a_cancelled_stream_is_closed_and_counted():
    deltas, sent = [], asyncio.Event()

    async def hang(_):
        await asyncio.sleep(0.05)
        sent.set()
        await forever()

    async with (
        stub(lambda _: [piece("a"), piece("b"), hang]) as server,
        OpenAIWorker(server.url, stream=True) as worker,
    ):
        running = asyncio.create_task(worker.generate(task(), deltas.append))
        await sent.wait()
        running.cancel()
        await asyncio.wait([running])
        await until(lambda: server.in_flight == 0)
    assert (text_of(deltas), counts_of(deltas)) == ("ab", (0, 0, 2))


@pytest.mark.parametrize(
    "reply", [{}, {"choices": []}, {"choices": "x"}, {"choices": [None]}, whole({"content": 5}), used(-1, 1)]
)
async def test_a_malformed_reply_is_a_worker_error(reply):
    with pytest.raises(WorkerError, match=r"no choices|unexpected shape"):
        await exchange(reply, task())


async def test_a_server_that_ignores_stream():
    deltas, _ = await exchange(whole("a\n\nb"), task(stream=True, stop="\n\n"))
    assert (text_of(deltas), counts_of(deltas)) == ("a\n\n", (7, 0, 3))


@pytest.mark.parametrize(("reason", "tokens"), [("stop", 3), ("length", 50)])
async def test_without_usage_tokens_are_estimated_so_that_budgets_still_run_out(reason, tokens):
    deltas, _ = await exchange(whole("twelve chars", reason) | {"usage": None}, task(max_tokens=50))
    assert counts_of(deltas) == (0, 0, tokens)


async def test_logprobs_of_chat():
    half = {"token": "�", "bytes": [240], "logprob": -0.5}
    other = [{"token": "c", "logprob": None}, {"token": "b", "logprob": -2}]
    reply = whole("x", logprobs={"content": [half | {"top_logprobs": [*other, half]}]})
    (delta,), body = await exchange(reply, task(logprobs=True, top_logprobs=2))
    assert (delta.logprobs, delta.token_texts) == ((-0.5,), ("\\xf0",))
    assert delta.top_logprobs == ((("\\xf0", -0.5), ("b", -2)),)
    assert (body["logprobs"], body["top_logprobs"]) == (True, 2)


async def test_logprobs_of_completions():
    logprobs = {"tokens": ["a", "b"], "token_logprobs": [-1, None], "top_logprobs": [{"a": -1}, None]}
    reply = {"choices": [{"text": "ab", "finish_reason": "stop", "logprobs": logprobs}]}
    (delta,), body = await exchange(reply, task(Prompt(text="Q"), logprobs=True))
    assert (delta.logprobs, delta.top_logprobs, body["logprobs"]) == ((-1, -math.inf), None, 1)


async def test_logprobs_that_were_ignored_are_an_error():
    with pytest.raises(ConfigError, match="sent no logprobs"):
        await exchange(whole("x"), task(logprobs=True))
