"""What a span says of a remote worker."""

from scaffolding import Scaffold
from scaffolding.controllers import MajorityVote
from scaffolding.workers import OpenAIWorker

from tests.support.telemetry import CONTENT, ended_fixture  # noqa: F401
from tests.workers.remote.stub import in_turn, refusal, stub


async def test_a_span_names_the_server_and_no_credential(ended, monkeypatch):
    secret = "not-for-export"
    monkeypatch.setenv(CONTENT, "true")
    async with stub(in_turn("4", refusal(400, f"No use for {secret}")), owner="vllm") as server:
        url = f"{server.url.replace('://', f'://me:{secret}@')}?key={secret}"
        async with Scaffold(OpenAIWorker(url)) as scaffold:
            await scaffold.run(MajorityVote(n=2), "Q")
    told = {(span.attributes["gen_ai.provider.name"], span.attributes["server.address"]) for span in ended("chat m")}
    assert told == {("vllm", "127.0.0.1")}
    exported = "".join(span.to_json() for span in ended())
    assert ("No use for ***" in exported, secret in exported) == (True, False)
