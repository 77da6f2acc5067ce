"""Which model a server runs, at the start and after an outage."""

import pytest

from scaffolding import ConfigError, Scaffold
from scaffolding.controllers import MajorityVote
from scaffolding.workers import OpenAIWorker

from tests.support.scripts import run
from tests.workers.remote.stub import in_turn, refusal, stub, whole


@pytest.mark.parametrize(
    ("cards", "options", "identity"),
    [
        ([{"id": "m", "created": 5}], {}, {"served model": "m"}),
        ([{"id": "a"}, {"id": "b"}], {"model": "c"}, {"served model": "c"}),
        (404, {"model": "c"}, {"served model": "c"}),
        (
            [{"id": "m", "root": "/run1"}, {"id": "x", "parent": "m", "root": "/lora"}],
            {"model": "m", "profile": "vllm"},
            {"served model": "m", "model root": "/run1", "adapter root x": "/lora"},
        ),
        (
            [{"id": "a.gguf", "owned_by": "llamacpp", "meta": {"n_params": 7, "size": 9}}],
            {"model": "any"},
            {"served model": "a.gguf", "parameters": "7", "bytes of weights": "9"},
        ),
    ],
)
async def test_the_identity_comes_from_the_list_of_models(cards, options, identity):
    async with stub(None, cards=cards) as server, OpenAIWorker(server.url, **options) as worker:
        assert await worker.model_identity() == identity


@pytest.mark.parametrize("card", [{"id": "new", "root": "/run1"}, {"id": "m", "root": "/run2"}])
async def test_a_server_that_comes_back_with_another_model_gets_no_request(card):
    def restart(_):
        server.cards = [card]
        return refusal(503)

    async with stub(restart, cards=[{"id": "m", "root": "/run1"}]) as server:
        with pytest.raises(ConfigError, match=r"another model: .*('m' became 'new'|'/run1' became '/run2')"):
            await run(MajorityVote(n=4), OpenAIWorker(server.url, capacity=1))
    assert len(server.bodies) == 1


async def test_replies_from_another_model_end_the_run():
    replies = [whole("4") | {"model": name} for name in ("big", "azure/big-2025-01-31", "small")]
    async with stub(in_turn(*replies)) as server, Scaffold(OpenAIWorker(server.url, capacity=1)) as scaffold:
        with pytest.raises(ConfigError, match="from 'big', and now from 'small'"):
            await scaffold.run(MajorityVote(n=3), "Q?")
