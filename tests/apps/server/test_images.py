"""Images through the server, for OpenAI's client and for our remote workers."""

import asyncio
import base64

import openai
import pytest

from scaffolding import Capabilities, ConfigError, Prompt, Sampling
from scaffolding.answers.kinds import resolve_kind
from scaffolding.controllers import BestOfN, MajorityVote, Sample
from scaffolding.testing import ScriptedWorker
from scaffolding.workers import JudgeWorker, OpenAIWorker, RemoteRewardWorker, connect

from tests.support.images import claiming, colour_of, noise, part, solid
from tests.support.scripts import run

RED, BLUE = solid("red"), solid("blue")


def showing(*parts, role="user"):
    return [{"role": role, "content": list(parts)}]


def text(words):
    return {"type": "text", "text": words}


async def test_parts_reach_the_worker_in_order(serve):
    server = await serve(colour_of, instruction="Say.")
    detailed = {"type": "image_url", "image_url": {"url": BLUE.url, "detail": "high"}}
    reply = await server.chat("vote(n=2)", showing(text("Is"), part(RED), text("like"), detailed))
    assert reply.choices[0].message.content == "red blue"
    assert server.worker.tasks[0].prompt.messages[0].parts == ("Is", RED, "like", BLUE, "\n\nSay.")
    assert (await server.chat(messages=showing(part(BLUE)))).choices[0].message.content == "blue"


async def test_a_bad_image_is_a_400_on_every_route_and_reaches_no_worker(serve):
    scored = []
    server = await serve(reward=scored.append, max_images=2, max_image_pixels=10_000)
    cut = part(noise(64, "JPEG")[:900])
    cases = {
        "Image 2: The JPEG image is truncated or corrupt": showing(part(RED), cut),
        "Image 2: The image is 101 by 100, over the limit of 10,000": showing(cut, part(claiming(101, 100))),
        "over the limit of 10,000": showing(part(claiming(10**5, 10**5))),
        "at most 2 images, and this one has 3": showing(part(RED)) * 3,
        "not valid base64": showing(part("data:image/png;base64,é")),
        "no format that can be read": showing(part("data:image/png;base64," + base64.b64encode(b"<svg/>").decode())),
        "role user or tool": showing(part(RED), role="assistant"),
        "image_url needs a url": showing({"type": "image_url", "image_url": {}}),
        "Only parts of these forms": showing({"type": "input_audio"}),
    }
    for message, messages in cases.items():
        for route, fields in (("chat/completions", {"stream": True}), ("score", {"text": "a"})):
            async with server.http.post(
                f"/v1/{route}", json={"model": "plain", "messages": messages} | fields
            ) as reply:
                assert (reply.status, message in await reply.text()) == (400, True), await reply.text()
    assert server.worker.tasks == scored == []
    await server.chat(messages=showing(part(noise(100)), part(RED)))  # at both limits


async def test_no_url_or_file_is_fetched(serve, tmp_path):
    (file := tmp_path / "red.png").write_bytes(RED.data)
    visits, server = [], await serve()
    async with await asyncio.start_server(lambda _, writer: visits.append(writer.close()), "127.0.0.1", 0) as host:
        for url in (f"http://127.0.0.1:{host.sockets[0].getsockname()[1]}/red.png", str(file), file.as_uri()):
            with pytest.raises(openai.BadRequestError, match="must be inline"):
                await server.chat(messages=showing(part(url)))
    assert visits == server.worker.tasks == []


async def test_only_a_model_that_sees_takes_images_and_a_photos_size(serve):
    blind = ScriptedWorker("Yes.")
    blind.capabilities = Capabilities(generate=True)
    seeing, server = await serve("a"), await serve(blind, JudgeWorker(blind))
    photo = showing(part(noise(1900, "BMP")))  # 4.8 MB as base64
    assert (await seeing.chat(messages=photo)).choices[0].message.content == "a"
    with pytest.raises(openai.APIStatusError, match="at most 4,194,304 bytes"):
        await server.chat(messages=photo)
    with pytest.raises(openai.BadRequestError, match="cannot see images"):
        await server.chat(messages=showing(part(RED)))
    async with server.http.post("/v1/score", json={"messages": showing(part(RED)), "text": "a"}) as reply:
        assert (reply.status, "cannot see the prompt's images" in await reply.text()) == (400, True)
    with pytest.raises(ConfigError, match="cannot see images"):
        await run(Sample(), OpenAIWorker(server.url), prompt=Prompt("Q?", images=[RED]))
    assert not blind.tasks


async def test_remote_workers_generate_continue_and_score_with_images(serve):
    server = await serve(colour_of, lambda candidate: candidate.prompt.images.count(BLUE))
    prompt = Prompt([{"role": "user", "content": ["Is", RED, "like", BLUE]}])
    result = await run(BestOfN(n=2), OpenAIWorker(server.url), reward=RemoteRewardWorker(server.url), prompt=prompt)
    assert (result.text, result.score) == ("red blue", 1)
    await run(Sample(), OpenAIWorker(server.url), prompt=result.candidate)
    assert (server.worker.tasks[-1].prompt, server.worker.tasks[-1].prefix) == (prompt, "red blue")


@pytest.mark.slow
async def test_votes_on_a_real_model_each_see_their_own_image(serve):
    model = connect("transformers:HuggingFaceTB/SmolVLM-256M-Instruct", image_options={"do_image_splitting": False})
    sampling, question = Sampling(temperature=0.3, max_tokens=4), "What colour is this? Answer in one word."
    server = await serve(model, kind=resolve_kind("text"), sampling=sampling)

    async def on_the_server(image):
        reply = await server.chat("vote(n=3)", showing(part(image), text(question)), seed=1)
        return reply.choices[0].tally["answer"]

    async def on_the_client(image):
        options = {"prompt": Prompt(question, images=[image]), "kind": "text", "sampling": sampling}
        return (await run(MajorityVote(n=3), OpenAIWorker(server.url), **options)).answer

    answers = await asyncio.gather(*(ask(image) for ask in (on_the_server, on_the_client) for image in (RED, BLUE)))
    assert [answer.strip(".").lower() for answer in answers] == ["red", "blue"] * 2
