"""Images and adapters over RPC."""

import pytest

from scaffolding import Capabilities, GenerateTask, Message, Prompt, PromptTooLong, Sampling
from scaffolding.controllers import Sample
from scaffolding.testing import ScriptedWorker
from scaffolding.workers.distributed.rpc import Hello, Timeouts
from scaffolding.workers.distributed.rpc.messages import CLIENT_ITEM, GenerateRequest, encode, parse_json, validate

from tests.support.images import colour_of, noise, solid
from tests.support.scripts import run
from tests.workers.distributed.rpc.in_memory import Member, MemoryCluster


def cluster():
    return MemoryCluster([ScriptedWorker(colour_of)], timeouts=Timeouts())


async def test_images_cross_up_to_the_size_of_a_message():
    prompt = Prompt("Q?", images=[solid("blue"), solid("red")])
    assert (await run(Sample(), cluster(), prompt=prompt)).text == "blue red"
    with pytest.raises(PromptTooLong, match="scale its images down"):
        await run(Sample(), cluster(), prompt=Prompt("Q?", images=[noise(1300, "BMP")]))


async def test_a_hello_carries_images_and_adapters():
    worker = ScriptedWorker("a")
    worker.capabilities = Capabilities(generate=True, images=True, adapters=("sql",))
    data = Member(worker).server.hello.encode()
    assert Hello.decode(data).capabilities == worker.capabilities


@pytest.mark.parametrize("text", ["Q", "\ud800"])
def test_a_task_keeps_its_adapter_and_images(text):
    prompt = Prompt([Message(role="user", content=[text, solid("red")])])
    request = GenerateRequest(kind="generate", id=0, task=GenerateTask(prompt=prompt, sampling=Sampling(adapter="sql")))
    assert validate(CLIENT_ITEM, parse_json(encode(request))) == request
