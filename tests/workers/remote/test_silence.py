"""Hours of waiting under default settings, on real sockets and a clock that skips the idle time."""

import asyncio
import selectors

import pytest

from scaffolding import PatienceExceeded, Scaffold
from scaffolding.apps.server import address
from scaffolding.apps.server.lifecycle import serving
from scaffolding.apps.server.settings import ServerSettings
from scaffolding.controllers import MajorityVote, Sample
from scaffolding.errors import TimedOut
from scaffolding.workers import OpenAIWorker

from tests.support.scripts import forever, run
from tests.support.virtual_time import now
from tests.workers.remote.stub import Stub, in_turn, piece, pieces_of, stub, task, used

END = [piece(" 42", "stop"), used(7, 200)]
COMMENT = b": alive\n\n"


class Clock(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        if events := super().select(None if timeout is None else min(timeout, 0.002)):
            return events
        self.now += timeout + 1e-6
        return []


def skipping_idle_time(work):
    clock = Clock()

    class Loop(asyncio.SelectorEventLoop):
        def time(self):
            return clock.now

    with asyncio.Runner(loop_factory=lambda: Loop(clock)) as runner:
        return runner.run(work)


def pause(seconds):
    return lambda _: asyncio.sleep(seconds)


def answered(script, method=None, *, served=False, **options):
    """The result, the requests that the upstream got, and the seconds that it took."""

    async def main():
        async with stub(script) as server:
            worker = OpenAIWorker(server.url, **options)
            if not served:
                return await run(method or Sample(), worker), len(server.bodies), now()
            with address.bind(address.resolve("127.0.0.1", 0, may_expose=False)) as bound:
                async with serving(Scaffold(worker), ServerSettings(), bound):
                    return await run(Sample(), OpenAIWorker(address.base_url(bound))), len(server.bodies), now()

    return skipping_idle_time(main())


@pytest.mark.parametrize("served", [False, True])
@pytest.mark.parametrize(
    ("reply", "requests"),
    [
        ([*[piece("so "), pause(62)] * 10, *END], 1),
        ([*[piece("so "), pause(120)] * 30, *END], 1),
        ([pause(620), *END], 1),
        ([*[COMMENT, pause(120)] * 30, *END], 1),
        ([piece({"role": "assistant"}), pause(3600), *END], 2),
    ],
    ids=["620 s", "an hour", "620 s unseen", "an hour of keep-alives", "an hour unseen"],
)
def test_a_slow_sample_finishes(reply, requests, served):
    result, sent, _ = answered(lambda _: reply, served=served)
    assert (result.answer, sent, result.usage.lower_bound) == ("42", requests, requests > 1)


@pytest.mark.parametrize("options", [{"stream": False}, {"profile": "openai"}])
def test_a_request_that_is_known_to_be_silent_is_not_sent_twice(options):
    async def slow(_):
        await asyncio.sleep(3600)
        return "42"

    assert answered(slow, **options)[1] == 1


def test_short_wrong_samples_do_not_win():
    long = [*[piece("so "), pause(62)] * 10, *END]
    result, sent, _ = answered(in_turn("7", "7", long, long, long), MajorityVote(n=5))
    assert (result.answer, len(result.candidates), sent) == ("42", 5, 5)


def test_a_request_keeps_its_place_in_the_servers_queue():
    slot = asyncio.Lock()

    async def release(_):
        slot.release()

    reply = [lambda _: slot.acquire(), *[piece("so "), pause(200)] * 10, release, *END]
    result, sent, took = answered(lambda _: reply, MajorityVote(n=6))
    assert (len(result.candidates), sent, took > 6 * 2000) == (6, 6, True)


@pytest.mark.parametrize("served", [False, True])
@pytest.mark.parametrize(("stall", "seconds"), [([forever], 900), ([piece("so "), forever], 300)])
def test_a_stall_is_retried(stall, seconds, served):
    result, sent, took = answered(in_turn(stall, END), served=served)
    assert (result.text, sent, seconds <= took < seconds + 30) == (" 42", 2, True)


def test_a_stall_is_noticed_while_later_requests_are_served():
    async def main():
        async with (
            stub(lambda _: END if server.bodies[1:] else [forever]) as server,
            OpenAIWorker(server.url) as worker,
        ):
            stalled = asyncio.create_task(pieces_of(worker, task()))
            while not (await asyncio.wait([stalled], timeout=100))[0] and now() < 2000:
                await pieces_of(worker, task("Another?"))
            return stalled.exception(), now()

    error, took = skipping_idle_time(main())
    assert isinstance(error, TimedOut) and took < 1000


def test_keep_alives_do_not_hide_a_stall_for_ever():
    _, sent, took = answered(in_turn([COMMENT, pause(200)] * 100, END))
    assert (sent, 7200 <= took < 7300) == (2, True)


def test_a_server_that_has_frozen_is_given_up_within_minutes(monkeypatch):
    def freeze(_):
        frozen.append(True)
        return [piece("so "), forever]

    async def models(self, request):
        return await (forever(request) if frozen else listing(self, request))

    frozen, listing = [], Stub.models
    monkeypatch.setattr(Stub, "models", models)

    async def main():
        async with stub(freeze) as server:
            with pytest.raises((PatienceExceeded, TimedOut)):
                await run(Sample(), OpenAIWorker(server.url))
        return now()

    assert skipping_idle_time(main()) < 700


def test_a_timeout_that_is_set_is_for_silence_too():
    result, sent, took = answered(in_turn([forever], [*[piece("so "), pause(4)] * 10, *END]), timeout=5)
    assert (result.answer, sent, 45 <= took < 50) == ("42", 2, True)
