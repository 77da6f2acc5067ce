"""Which error a server's refusal becomes, what it costs, and what a worker concludes from it."""

import asyncio
import json
import random

import pytest

from scaffolding import (
    ConfigError,
    Outage,
    RateLimited,
    SampleRejected,
    Sampling,
    Scaffold,
    WorkerError,
    WorkerUnavailable,
)
from scaffolding.controllers import BestOfN, MajorityVote, Sample
from scaffolding.testing import ScriptedWorker
from scaffolding.workers import JudgeWorker, OpenAIWorker, TritonWorker
from scaffolding.workers.remote import probing
from scaffolding.workers.remote.errors import (
    BadRequest,
    OverTokenRate,
    QuotaSpent,
    ServerError,
    Unauthorized,
    error_class,
)

from tests.support import until
from tests.support.scripts import forever, run
from tests.support.servers import free_port
from tests.support.templates import real_template
from tests.workers.remote.stub import (
    drop,
    encoded,
    in_turn,
    piece,
    pieces_of,
    refusal,
    stub,
    task,
    text_of,
    used,
    web,
    whole,
)
from tests.workers.remote.templated import Templated, templated

QUOTA = "You exceeded your current quota, please check your plan and billing details."
TOO_LARGE = "Request too large for m on tokens per min (TPM): Limit 30000, Requested 32800."
DONE = b"data: [DONE]\n\n"


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("scaffolding.scheduling.health.MIN_BACKOFF", 0.01)
    monkeypatch.setattr(probing, "PAUSES", [0.001] * len(probing.PAUSES))


def gemini(quota):
    return {"message": QUOTA, "status": "RESOURCE_EXHAUSTED", "details": [{"violations": [{"quotaId": quota}]}]}


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        (429, {"message": QUOTA, "code": "insufficient_quota"}, QuotaSpent),
        (429, {"message": f"litellm.RateLimitError: OpenAIException - {QUOTA}", "code": "429"}, QuotaSpent),
        (429, {"message": "Rate limit reached on requests per day (RPD): Limit 200"}, QuotaSpent),
        (429, {"message": "Rate limit exceeded: free-models-per-day."}, QuotaSpent),
        (429, gemini("GenerateRequestsPerDayPerProjectPerModel"), QuotaSpent),
        (402, {"message": "Insufficient Balance"}, QuotaSpent),
        (400, {"message": "Your credit balance is too low to access the API."}, QuotaSpent),
        (400, {"message": "You have reached your specified workspace API usage limits."}, QuotaSpent),
        (400, {"message": "Budget has been exceeded! Current cost: 11", "type": "budget_exceeded"}, QuotaSpent),
        (None, {"message": "Out of credits", "code": 402}, QuotaSpent),
        (429, {"message": TOO_LARGE, "code": "rate_limit_exceeded"}, OverTokenRate),
        (400, {"message": "API key not valid. Please pass a valid API key."}, Unauthorized),
        (429, gemini("GenerateRequestsPerMinutePerProjectPerModel"), RateLimited),
        (429, {"message": "Quota exceeded for requests. Ask for a quota increase."}, RateLimited),
        (429, {"message": "You exceeded your current quota of requests per minute."}, RateLimited),
        (429, {"message": "Limit on requests per min (RPM): 3. Add a payment method under billing."}, RateLimited),
        (429, {"message": "Rate limit reached on tokens per min (TPM): Limit 30000, Used 29000"}, RateLimited),
        (429, {"message": f"{QUOTA} Please retry in 2.5s."}, RateLimited),
        (429, {"message": "Over 10 requests/s. This does not count against your daily quota."}, RateLimited),
        (None, {"message": "Slow down", "type": "rate_limit_error"}, RateLimited),
        (None, {"message": "Slow down", "code": "429"}, RateLimited),
        (None, {"message": "Overloaded", "type": "overloaded_error"}, Outage),
        *[(status, {"message": "no"}, Outage) for status in (408, 502, 503, 504, 529)],
        (500, {"message": "no"}, ServerError),
        (400, {"message": "Filtered", "code": "content_filter"}, SampleRejected),
        (400, {"message": "[{'msg': 'Bad role', 'input': 'Why insufficient funds?'}]"}, BadRequest),
    ],
)
def test_how_providers_word_their_errors(status, error, kind):
    assert error_class(status, {"error": error}) is error_class(status, [{"error": error}]) is kind


@pytest.mark.parametrize(("wait", "kind"), [(2, RateLimited), (600, QuotaSpent)])
def test_a_quota_that_comes_back_at_once_is_a_rate_limit(wait, kind):
    assert error_class(429, {"error": {"message": QUOTA}}, wait) is kind


@pytest.mark.parametrize("error", [{"message": QUOTA, "code": "insufficient_quota"}, {"message": TOO_LARGE}])
async def test_what_waiting_cannot_cure_stops_a_vote_at_once(error):
    async with stub(lambda _: web.json_response({"error": error}, status=429)) as server:
        with pytest.raises(ConfigError, match=error["message"][:20]):
            await run(MajorityVote(n=64), OpenAIWorker(server.url, capacity=8), sampling=Sampling(max_tokens=20_000))
    assert len(server.bodies) <= 16


async def test_our_default_limit_gives_way_to_an_accounts_tokens_a_minute():
    async with stub(lambda body: refusal(429, TOO_LARGE) if body["max_tokens"] > 30_000 else "4") as server:
        assert (await run(Sample(), OpenAIWorker(server.url))).answer == "4"


async def test_a_burst_of_429s_without_retry_after_costs_no_sample_and_no_tokens():
    loop = asyncio.get_running_loop()
    end = None

    def answer(_):
        nonlocal end
        end = end or loop.time() + 1.5
        return refusal(429) if loop.time() < end else "4"

    async with stub(answer) as server:
        result = await run(MajorityVote(n=64), OpenAIWorker(server.url))
    assert len(server.bodies) > 64
    assert (len(result.candidates), result.usage.completion_tokens, result.usage.lower_bound) == (64, 3 * 64, False)


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("text/event-stream", encoded(piece("é 4")) + encoded(piece("", "stop")) + encoded(used(7, 3)) + DONE[:-2]),
        ("application/json", json.dumps(whole("é 4"), ensure_ascii=False).encode()),
    ],
    ids=["stream", "whole"],
)
async def test_a_close_delimited_reply_cut_at_any_byte_is_an_outage(kind, body):
    reply = sent = f"HTTP/1.0 200 OK\r\nContent-Type: {kind}\r\n\r\n".encode() + body

    async def answer(reader, writer):
        await reader.readuntil(b"}]")
        writer.write(sent)
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with OpenAIWorker(url, profile="generic", model="m") as worker:
            assert text_of(await pieces_of(worker, task())) == "é 4"
            for size in range(len(reply)):
                sent = reply[:size]
                with pytest.raises(Outage):
                    await pieces_of(worker, task())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("replies", "tokens", "lower_bound"),
    [
        ([[piece("4", "stop"), used(7, 3)]], 3, False),
        ([refusal(429), refusal(503), "4"], 3, False),
        ([[piece("4", "stop")]], 1, True),
        ([{"choices": whole("4")["choices"]}], 1, True),
        ([refusal(504), "4"], 3, True),
        ([[drop], "4"], 3, True),
    ],
    ids=["counted", "refused", "stream without counts", "reply without counts", "gateway timeout", "reset"],
)
async def test_usage_is_exact_or_marked(replies, tokens, lower_bound, stream):
    async def streamed(ctx, prompt):
        async with ctx.stream(prompt) as deltas:
            async for _ in deltas:
                pass
        return deltas.candidate

    async with stub(in_turn(*replies)) as server:
        result = await run(streamed if stream else Sample(), OpenAIWorker(server.url))
    assert (result.text, result.usage.completion_tokens, result.usage.lower_bound) == ("4", tokens, lower_bound)


@pytest.mark.parametrize("script", [forever, lambda _: [piece("4"), forever]], ids=["silent", "begun"])
async def test_a_cancelled_request_is_marked(script):
    async with stub(script) as server, Scaffold(OpenAIWorker(server.url)) as scaffold:
        handle = scaffold.start(Sample(), "Q?")
        await until(lambda: server.in_flight)
        assert not handle.usage.lower_bound
        handle.cancel()
        await until(lambda: handle.usage.lower_bound)


@pytest.mark.parametrize("counted", [False, True])
async def test_a_judges_estimated_tokens_are_marked(counted):
    async with stub(lambda _: [piece("Yes", "stop"), *[used(7, 1)] * counted]) as server:
        async with Scaffold(ScriptedWorker("4"), JudgeWorker(OpenAIWorker(server.url))) as scaffold:
            result = await scaffold.run(BestOfN(n=2), "Q?")
        assert (result.score, result.usage.lower_bound) == (1, not counted)


async def test_a_stream_that_we_leave_at_a_stop_string_is_marked():
    async with stub(lambda _: [piece("Yes."), forever]) as server:
        result = await run(Sample(), OpenAIWorker(server.url), sampling=Sampling(stop="."))
    assert (result.text, result.usage.lower_bound) == ("Yes.", True)


@pytest.mark.parametrize("status", [429, 500, 503])
async def test_a_failed_probe_is_made_again_and_its_tokens_are_marked(status):
    faults = iter(range(10))

    def answer(body):
        if body["messages"][0]["content"] == "Q?":
            return whole("Maybe \\boxed{3}. No,", "length")
        return "Fine.</think>OK" if next(faults, None) is None else refusal(status)

    async with stub(answer) as server:
        result = await run(Sample(), OpenAIWorker(server.url))
    assert (result.answer, result.usage.completion_tokens, result.usage.lower_bound) == (None, 6, True)


@pytest.mark.parametrize("field", ["stream", "stream_options"])
async def test_a_server_that_refuses_to_stream_is_asked_once(field):
    async with stub(lambda body: refusal(400, f"'{field}' is not supported") if field in body else "4") as server:
        result = await run(MajorityVote(n=3), OpenAIWorker(server.url, capacity=1))
    assert (len(result.candidates), result.usage.lower_bound) == (3, False)
    assert ["stream" in body for body in server.bodies] == [True, *[field != "stream"] * 3]


async def test_another_refusal_that_mentions_a_stream_does_not_end_streaming():
    async with (
        stub(in_turn(*[refusal(400, "Bad image stream")] * 2, "4")) as server,
        OpenAIWorker(server.url) as worker,
    ):
        with pytest.raises(WorkerError, match="Bad image"):
            await pieces_of(worker, task())
        await pieces_of(worker, task())
    assert server.bodies[-1]["stream"]


@pytest.mark.parametrize("kind", [OpenAIWorker, TritonWorker])
async def test_a_wrong_address_fails_at_once(kind, caplog):
    with pytest.raises(WorkerUnavailable, match="connection") as caught:
        await run(Sample(), kind(f"http://127.0.0.1:{free_port()}/v1"))
    assert not isinstance(caught.value, Outage) and not caplog.records


@pytest.mark.parametrize("status", [429, 500, 503])
async def test_a_server_that_is_busy_at_the_start_is_waited_for(status, caplog):
    async with stub(lambda _: "4", cards=status) as server:
        running = asyncio.create_task(run(Sample(), OpenAIWorker(server.url)))
        await until(lambda: "to start" in caplog.text)
        server.cards = [{"id": "m"}]
        assert (await running).answer == "4"


@pytest.mark.parametrize("status", [429, 500, 503])
async def test_faults_at_the_start_change_nothing_that_is_concluded(status, monkeypatch):
    chance, share, post = random.Random(status), 0, Templated.post

    async def faulty(self, request):
        return refusal(status) if chance.random() < share else await post(self, request)

    async def conclusions():
        async with Scaffold(worker := OpenAIWorker(server.url)):
            return worker.capabilities, worker._server.controls, type(worker._server.renderer)

    monkeypatch.setattr(Templated, "post", faulty)
    async with templated("vllm", real_template("gptoss"), "4") as server:
        expected, share = await conclusions(), 0.25
        assert await conclusions() == expected
    assert expected[1].efforts
