"""Which hosts get which key from the environment."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from scaffolding import ConfigError, Scaffold
from scaffolding.apps.cli.main import main
from scaffolding.workers import JudgeWorker, OpenAIWorker, RemoteRewardWorker, TritonWorker, connect
from scaffolding.workers.common.hosts import host_of

from tests.support import need_module
from tests.workers.remote.stub import stub


@pytest.fixture
async def servers(monkeypatch):
    monkeypatch.setenv("SCAFFOLDING_API_KEY", "main")
    monkeypatch.setenv("OPENAI_API_KEY", "openai")
    monkeypatch.setenv("SCAFFOLDING_SERVE_KEY", "serve")
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(stub(lambda _: "Yes, 4")) for _ in range(4)]


def keys_at(servers):
    return [{each.headers.get("Authorization", " ").split(" ")[1] for each in server.requests} for server in servers]


@pytest.mark.parametrize("own_keys", [False, True])
@pytest.mark.parametrize("way", ["python", "ask", "eval"])
async def test_a_generator_a_role_and_a_judge_on_their_own_hosts(servers, way, own_keys, monkeypatch, tmp_path):
    first, replica, role, judge = (server.url for server in servers)
    if own_keys:
        monkeypatch.setenv("SCAFFOLDING_MY_STRONG_API_KEY", "role")
        monkeypatch.setenv("SCAFFOLDING_REWARD_API_KEY", "judge")
    if way == "python":
        reward = JudgeWorker(connect(judge))
        async with Scaffold([connect(first), OpenAIWorker(replica)], reward, roles={"my-strong": connect(role)}):
            pass
    else:
        (questions := tmp_path / "questions.jsonl").write_text('{"question": "Q?", "answer": "4"}')
        command = ["ask", "Q?"] if way == "ask" else ["eval", str(questions), "--out", str(tmp_path / "out")]
        command += ["--worker", first, "--worker", replica, "--role", f"my-strong={role}", "--reward", f"judge:{judge}"]
        assert await asyncio.to_thread(main, [*command, "--controller", "best_of_n(n=2)"]) == 0
    assert keys_at(servers) == [{"main"}, {"main"}, *([{"role"}, {"judge"}] if own_keys else [{""}, {""}])]


async def test_whatever_shares_the_generators_host_shares_its_key(servers):
    url = servers[0].url
    reward = RemoteRewardWorker(url, profile="vllm")
    async with Scaffold(OpenAIWorker(url), reward, roles={"strong": OpenAIWorker(servers[0].origin)}):
        assert (len(servers[0].requests), keys_at(servers)[0]) == (3, {"main"})


async def test_a_generator_with_its_own_key_does_not_draw_the_variable_to_its_host(servers):
    async with Scaffold(OpenAIWorker(servers[0].url, api_key="own"), JudgeWorker(OpenAIWorker(servers[0].url))):
        assert keys_at(servers)[0] == {"own", ""}


async def test_a_worker_keeps_the_key_that_was_set_when_it_was_made(servers, monkeypatch):
    first = OpenAIWorker(servers[0].url)
    monkeypatch.setenv("SCAFFOLDING_API_KEY", "other")
    async with Scaffold([first, OpenAIWorker(servers[1].url)]):
        assert keys_at(servers)[:2] == [{"main"}, {"other"}]


@pytest.mark.parametrize(
    ("role", "advice"),
    [("generator", "check the key in SCAFFOLDING_API_KEY"), ("reward", "sent: set SCAFFOLDING_REWARD_API_KEY")],
)
async def test_a_401_names_the_variable(servers, role, advice):
    servers[role == "reward"].cards = 401
    with pytest.raises(ConfigError, match=advice):
        await Scaffold(OpenAIWorker(servers[0].url), JudgeWorker(OpenAIWorker(servers[1].url))).__aenter__()


@pytest.mark.slow
async def test_ray_replicas_follow_the_same_rule(servers):
    need_module("ray")
    from scaffolding.workers import RayWorker

    generator, role = (RayWorker(server.url, replicas=1, cpus=0.5, gpus=0) for server in servers[:2])
    async with Scaffold(generator, JudgeWorker(OpenAIWorker(servers[0].url)), roles={"strong": role}):
        assert keys_at(servers)[:2] == [{"main"}, {""}]


def test_a_host_is_a_scheme_a_name_and_a_port():
    assert host_of("https://me:pw@A.invalid/v1") == host_of("https://a.invalid:443/other")
    assert host_of("triton://a.invalid/m") == host_of(TritonWorker("triton://a.invalid/m")._client.name)
    others = "http://a.invalid:443", "https://a.invalid:444", "https://b.a.invalid", "https://a.invalid"
    assert len(set(map(host_of, others))) == 4
