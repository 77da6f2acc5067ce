"""Adapters as models, for OpenAI's client and for our remote worker."""

import openai
import pytest

from scaffolding import ConfigError, Sampling
from scaffolding.controllers import MajorityVote, Sample
from scaffolding.testing import ScriptedWorker
from scaffolding.workers import OpenAIWorker

from tests.support.scripts import run


def adapted(*names):
    worker = ScriptedWorker(lambda task: task.sampling.adapter or "base")
    worker.capabilities = worker.capabilities.model_copy(update={"adapters": names})
    return worker


async def test_the_adapters_of_every_replica_are_models(serve):
    server = await serve([adapted("sql", "law", "odd"), adapted("law", "sql")], controllers={"careful": Sample()})
    listed = [(card.id, getattr(card, "parent", None)) async for card in server.client.models.list()]
    assert listed == [("plain", None), ("sql", "plain"), ("law", "plain"), ("careful", None)]
    assert (await server.client.models.retrieve("law")).parent == "plain"
    for model, text in (("sql", "sql"), ("plain", "base")):
        assert (await server.chat(model, logprobs=True)).choices[0].message.content == text
    async with server.http.post("/v1/completions", json={"model": "law", "prompt": "Q"}) as reply:
        assert (await reply.json())["choices"][0]["text"] == "law"
    with pytest.raises(openai.NotFoundError):
        await server.chat("odd")


async def test_a_controller_runs_on_an_adapter(serve):
    server = await serve(adapted("sql", "law"))
    await server.chat("vote(n=3)", extra_body={"adapter": "sql"})
    assert [task.sampling.adapter for task in server.worker.tasks] == ["sql"] * 3
    for model, adapter, message in (("vote(n=3)", "odd", "no adapter 'odd'"), ("law", "sql", "different adapters")):
        with pytest.raises(openai.BadRequestError, match=message):
            await server.chat(model, extra_body={"adapter": adapter})


@pytest.mark.parametrize("name", ["plain", "careful", "vote", "vote(n=2)"])
async def test_a_name_with_two_meanings_is_refused_at_the_start(serve, name):
    with pytest.raises(ConfigError, match="names both an adapter and"):
        await serve(adapted(name), controllers={"careful": MajorityVote(n=2)})


async def test_the_remote_worker_finds_and_uses_them(serve):
    url = (await serve(adapted("sql", "law"))).url
    assert (await run(Sample(), OpenAIWorker(url))).text == "base"
    assert (await run(Sample(), OpenAIWorker(url), sampling=Sampling(adapter="law"))).text == "law"
    assert (await run(Sample(), OpenAIWorker(url, model="sql"))).text == "sql"
    with pytest.raises(ConfigError, match="no adapter 'odd': it has sql, law"):
        await run(Sample(), OpenAIWorker(url), sampling=Sampling(adapter="odd"))
