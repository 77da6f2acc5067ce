"""Images and adapters over a link, and what a peer from before them reads."""

import json

import pytest

from scaffolding import Capabilities, GenerateTask, Message, Prompt, PromptTooLong, Sampling
from scaffolding.controllers import Sample
from scaffolding.testing import ScriptedWorker
from scaffolding.workers.distributed.rpc import Hello, Timing
from scaffolding.workers.distributed.rpc.messages import Generate, encode

from tests.support.images import colour_of, noise, solid
from tests.support.scripts import run
from tests.workers.distributed.rpc.in_memory import Member, MemoryCluster


def cluster():
    return MemoryCluster([ScriptedWorker(colour_of)], timing=Timing())


async def test_images_cross_up_to_the_size_of_a_message():
    prompt = Prompt("Q?", images=[solid("blue"), solid("red")])
    assert (await run(Sample(), cluster(), prompt=prompt)).text == "blue red"
    with pytest.raises(PromptTooLong, match="scale its images down"):
        await run(Sample(), cluster(), prompt=Prompt("Q?", images=[noise(1300, "BMP")]))


async def test_a_hello_has_images_and_adapters_where_an_older_client_ignores_them():
    worker = ScriptedWorker("a")
    worker.capabilities = Capabilities(generate=True, images=True, adapters=("sql",))
    data = Member(worker).host.hello.encode()
    assert json.loads(data)["capabilities"] == {"generate": True}
    assert Hello.decode(data).capabilities == worker.capabilities


@pytest.mark.parametrize("text", ["Q", "\ud800"])
def test_a_task_leaves_out_what_it_does_not_use(text):
    def sent(adapter):
        task = GenerateTask(prompt=Prompt([Message(role="user", content=[text])]), sampling=Sampling(adapter=adapter))
        return json.loads(encode(Generate(kind="generate", id=0, task=task)))["task"]

    assert sent(None) == {"prompt": {"messages": [{"role": "user", "content": text}]}, "sampling": {}}
    assert sent("sql")["sampling"] == {"adapter": "sql"}
