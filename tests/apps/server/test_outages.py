"""What clients learn of a fault behind the server, and of the model there."""

import asyncio
import itertools

import pytest

from scaffolding import (
    ConfigError,
    Delta,
    Outage,
    RateLimited,
    SampleRejected,
    Scaffold,
    WorkerError,
)
from scaffolding.apps.server.errors import to_api_error
from scaffolding.controllers import Sample
from scaffolding.errors import NoAccess, TimedOut
from scaffolding.testing import ScriptedWorker
from scaffolding.workers import OpenAIWorker
from scaffolding.workers.remote.errors import error_class

from tests.support.scripts import run
from tests.support.virtual_time import in_virtual_time


@pytest.mark.parametrize(
    ("error", "status", "retry_after", "seen_as"),
    [
        (RateLimited("slow down", retry_after=90), 429, "90", RateLimited),
        (Outage("down"), 503, "1", Outage),
        (TimedOut("silent"), 504, "1", Outage),
        (NoAccess("quota"), 502, None, NoAccess),
        (SampleRejected("filtered"), 500, None, SampleRejected),
        (WorkerError("no memory"), 500, None, WorkerError),
    ],
)
async def test_a_fault_keeps_its_kind_through_the_server(serve, error, status, retry_after, seen_as):
    server = await serve([error])
    async with server.post() as response:
        assert (response.status, response.headers.get("Retry-After")) == (status, retry_after)
        body = await response.json()
    assert error_class(status, body) is error_class(None, body) is seen_as


def test_every_request_that_patience_ends_is_told_the_cause():
    async def main():
        worker = ScriptedWorker([RateLimited("slow down")])
        worker.capacity = 1
        async with Scaffold(worker, patience=45) as scaffold:
            return await asyncio.gather(*(scaffold.run(Sample(), "Q?") for _ in range(3)), return_exceptions=True)

    assert [(each.status, each.retry_after) for each in map(to_api_error, in_virtual_time(main()))] == [(429, 5)] * 3


async def test_lost_samples_and_a_lower_bound_are_reported(serve):
    class Lossy(ScriptedWorker):
        calls = itertools.count()

        async def generate(self, task, emit):
            emit(Delta(lower_bound=True))
            if next(self.calls) == 0:
                raise WorkerError("no memory")
            return await super().generate(task, emit)

    server = await serve(Lossy("4"))
    async with server.post(model="vote(n=4)") as response:
        reply = await response.json()
    assert (reply["choices"][0]["tally"]["lost"], reply["usage"]["lower_bound"]) == (1, True)
    assert (await run(Sample(), OpenAIWorker(server.url))).usage.lower_bound


async def test_the_server_hands_on_its_models_identity(serve):
    class Weighted(ScriptedWorker):
        weights = "old"

        async def model_identity(self):
            return {"weights": self.weights}

    server = await serve(Weighted("4"))
    async with Scaffold(worker := OpenAIWorker(server.url)) as scaffold:
        assert await worker.model_identity() == {"weights": "old"}
        server.worker.weights = "new"
        server.api.admission.closed = True
        with pytest.raises(ConfigError, match="weights 'old' became 'new'"):
            await scaffold.run(Sample(), "Q?")
