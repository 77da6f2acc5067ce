"""Images through controllers, rewards, recordings, traces and the command line."""

import json

import pytest

from scaffolding import Capabilities, ConfigError, Prompt, PromptError, Score, ToolCall, Trace, Worker, workers
from scaffolding.apps.cli.main import main
from scaffolding.controllers import Agent, BestOfN, MajorityVote, Refine, Sample
from scaffolding.testing import ScriptedWorker
from scaffolding.workers import JudgeWorker, ReplayWorker

from tests.support import ROOT
from tests.support.browser import browse
from tests.support.images import colour_of, noise, solid
from tests.support.scripts import run
from tests.support.telemetry import CONTENT, ended_fixture  # noqa: F401

RED, BLUE = solid("red"), solid("blue", (12, 8))
ASKED = Prompt("Which colour?", images=[RED])


def blind():
    worker = ScriptedWorker("Yes.")
    worker.capabilities = Capabilities(generate=True)
    return worker


def look() -> str:
    """Look again."""
    return "Done"


@pytest.mark.parametrize(
    ("controller", "script"),
    [(Refine(rounds=1), "So 1"), (Agent(tools=[look]), [ToolCall(name="look", arguments="{}"), "1"])],
)
async def test_every_turn_of_a_method_shows_the_images(controller, script):
    worker = ScriptedWorker(script)
    await run(controller, worker, prompt=ASKED, instruction="Be brief.")
    assert len(worker.tasks) > 1
    assert {task.prompt.images for task in worker.tasks} == {(RED,)}


async def test_a_generator_that_cannot_see_is_refused():
    worker = blind()
    with pytest.raises(ConfigError, match="cannot see images"):
        await run(MajorityVote(n=2), worker, prompt=ASKED)
    assert not worker.tasks


async def test_a_reward_sees_the_images_or_is_refused():
    class Reader(Worker):
        capabilities = Capabilities(score=True)

        async def score(self, task):
            return Score(value=1)

    async def score(reward):
        return (await run(BestOfN(n=2), ScriptedWorker("red"), reward=reward, prompt=ASKED)).score

    assert await score(JudgeWorker(ScriptedWorker(lambda task: "Yes." if colour_of(task) == "red" else "No."))) == 1
    assert await score(lambda candidate: len(candidate.prompt.images)) == 1
    assert await score(None) == -1
    for reward in (Reader(), JudgeWorker(blind())):
        with pytest.raises(ConfigError, match="cannot see the prompt's images"):
            await score(reward)


@pytest.mark.parametrize("question", ["Which colour?", ""])
async def test_recorded_images_are_different_inputs(question):
    replay = ReplayWorker(ROOT / "tests/fixtures/recording-v1-images.jsonl")
    for name in ("red", "blue"):
        prompt = Prompt(question, images=[ROOT / f"tests/fixtures/{name}.png"])
        for instruction in (None, "Be brief."):
            assert (await run(Sample(), replay, prompt=prompt, instruction=instruction)).text == name
    for other in ("Which colour?", Prompt("How large?", images=prompt.images), Prompt(question, images=[noise(4)])):
        with pytest.raises(PromptError, match="no recording"):
            await run(Sample(), replay, prompt=other)


def test_ask_shows_and_records_images(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, data in {"red.png": RED.data, "blue.png": BLUE.data, "cut.png": noise(64)[:900]}.items():
        (tmp_path / name).write_bytes(data)

    def ask(*flags):
        return main(["ask", "Which?", "--json", "--controller", "sample", *flags]), *capsys.readouterr()

    both = ("--image", "blue.png", "--image", "red.png")
    with monkeypatch.context() as patch:
        patch.setattr(workers, "connect", lambda spec: ScriptedWorker(colour_of))
        assert json.loads(ask(*both, "--record", "r.jsonl")[1])["text"] == "blue red"
        ask("--record", "r.jsonl")
    rows = [json.loads(line) for line in (tmp_path / "r.jsonl").read_text().splitlines()]
    assert (rows[0]["images"], "images" in rows[1]) == ([BLUE.digest, RED.digest], False)
    texts = [json.loads(ask("--worker", "replay:r.jsonl", *flags)[1])["text"] for flags in (both, ())]
    assert texts == ["blue red", "nothing"]
    for file, cause in (("cut.png", "truncated"), ("none.png", "No such file")):
        status, _, error = ask("--worker", "replay:r.jsonl", "--image", file)
        assert (status, file in error, cause in error) == (2, True, True)


async def test_telemetry_names_an_image_and_never_holds_it(ended, monkeypatch):
    monkeypatch.setenv(CONTENT, "true")
    await run(Sample(), ScriptedWorker("red"), prompt=ASKED)
    [message] = json.loads(ended("chat")[0].attributes["gen_ai.input.messages"])
    image = {"type": "image", "mime_type": "image/png", "sha256": RED.digest}
    assert message["parts"] == [image, {"type": "text", "content": "Which colour?"}]


@pytest.mark.slow
def test_a_trace_holds_each_image_once_and_its_page_shows_them(tmp_path):
    trace = Trace.model_validate_json((ROOT / "tests/fixtures/trace-v1-search.json").read_bytes())
    trace = trace.model_copy(update={"images": (RED, BLUE)})
    for name in ("trace.json", "trace.html"):
        trace.save(tmp_path / name)
        assert (tmp_path / name).read_text().count(RED.url.partition(",")[2]) == 1
    assert Trace.model_validate_json((tmp_path / "trace.json").read_bytes()).images == (RED, BLUE)
    with browse(tmp_path / "trace.html") as page:
        assert page.eval_on_selector_all("#images img", "all => all.map(each => each.naturalWidth)") == [8, 12]


async def test_a_trace_has_the_prompts_images():
    prompt = Prompt("Q?", images=[solid("red")])
    assert (await run(Sample(), ScriptedWorker("It is 4"), prompt=prompt)).trace.images == prompt.images
