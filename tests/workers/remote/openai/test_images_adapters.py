"""Images and adapters in other servers' dialects."""

import pytest

from scaffolding import ConfigError, Image, Prompt, Sampling
from scaffolding.controllers import Sample
from scaffolding.workers import OpenAIWorker

from tests.support import SMOL
from tests.support.images import PIL, part, saved, solid
from tests.support.scripts import run
from tests.workers.remote.stub import exchange, stub, task

RED = solid("red")


async def test_images_go_as_content_parts_that_any_server_decodes():
    webp = Image(saved(PIL.Image.new("RGBA", (4, 4)), "WEBP", lossless=True))
    _, body = await exchange("a", task(Prompt([{"role": "user", "content": [RED, "or", webp]}])), owner="vllm")
    first, words, second = body["messages"][0]["content"]
    assert (first, words) == (part(RED), {"type": "text", "text": "or"})
    sent = Image(second["image_url"]["url"])
    assert (sent.media_type, sent.to_pil().getpixel((0, 0))) == ("image/png", (255, 255, 255))


async def test_a_server_that_would_lose_the_images_is_not_asked():
    prompt = Prompt("Q?", images=[RED])
    with pytest.raises(ConfigError, match="holds no images"):
        await exchange("a", task(prompt, prefix="So"), owner="tensorrt_llm", tokenizer=SMOL)
    async with stub(lambda _: "a") as server:
        with pytest.raises(ConfigError, match="cannot see images"):
            await run(Sample(), OpenAIWorker(server.url, profile="transformers"), prompt=prompt)


@pytest.mark.parametrize(("owner", "model"), [("vllm", "sql"), ("sglang", "base:sql")])
async def test_an_adapter_is_sent_as_the_model(owner, model):
    cards = [{"id": "base", "owned_by": owner}, {"id": "sql", "parent": "base"}, {"id": "odd", "parent": "other"}]
    async with stub(lambda _: "a", cards=cards) as server, OpenAIWorker(server.url) as worker:
        assert worker.capabilities.adapters == ("sql",)
        for adapter in ("sql", None):
            await run(Sample(), worker, sampling=Sampling(adapter=adapter))
    assert [body["model"] for body in server.bodies] == [model, "base"]
