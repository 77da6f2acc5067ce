"""The commands on a fleet, with passwords, the manual's ACL, TLS and a real model."""

import argparse
import json
import re
import signal
import subprocess
import sys
import urllib.request

import pytest

from scaffolding import ConfigError, Prompt, Sampling, Scaffold, workers
from scaffolding.apps.cli.main import main
from scaffolding.apps.options import add_worker_flags
from scaffolding.controllers import MajorityVote
from scaffolding.workers.distributed.mqtt.address import CA_FILE, PASSWORD, USERNAME

from tests.support import ROOT, SMOL
from tests.support.broker import Broker
from tests.workers.distributed.mqtt.programs import REWARD, WORKER
from tests.workers.remote.stub import stub

USERS = {"member": "hunter2-of-member", "client": "hunter2-of-client"}
(ACL,) = re.findall(r"```text\n(user member.*?)```", (ROOT / "docs/reference/scaling.md").read_text(), re.DOTALL)


def login(user):
    return f"{user}:{USERS[user]}"


@pytest.fixture
def guarded(tmp_path_factory, certificates, monkeypatch):
    monkeypatch.setenv(CA_FILE, str(certificates.authority))
    with Broker(tmp_path_factory.mktemp("broker"), users=USERS, acl=ACL, tls=certificates) as broker:
        yield broker


@pytest.mark.slow
async def test_ask_eval_and_serve_run_behind_tls_and_the_acl_and_show_no_password(guarded, launch, tmp_path):
    variables = {USERNAME: "member", PASSWORD: USERS["member"]}
    member = launch("join", guarded.url("lab"), "--worker", WORKER, "--reward", REWARD, **variables)
    await member.says(f"Joined {guarded.url('lab')} with ScriptedWorker and length")
    url = guarded.url("lab", login("client"))

    flags = ("--controller", "best_of_n(n=4)", "--seed", "1", "--json")
    fleet = ("--worker", url, "--model", "ScriptedWorker", "--reward", url, "--reward-model", "length", *flags)
    local = ("--worker", WORKER, "--reward", REWARD, *flags)
    rows = [json.dumps({"question": f"Q{index}", "answer": str(index % 7)}) for index in range(21)]
    (tmp_path / "questions.jsonl").write_text("\n".join(rows))

    async def report(*arguments):
        program = launch(*arguments)
        assert await program.status() == 0, program.err
        return json.loads(program.out)

    asked = await report("ask", "Q", *fleet, "--trace", "trace.json", "--record", "record.jsonl")
    assert asked["candidates"] == (await report("ask", "Q", *local))["candidates"]
    (evaluated,) = (await report("eval", "questions.jsonl", "--out", "fleet", *fleet))["runs"]
    (expected,) = (await report("eval", "questions.jsonl", "--out", "local", *local))["runs"]
    assert 0 < evaluated["accuracy"] == expected["accuracy"]
    assert evaluated["completion_tokens"] == expected["completion_tokens"]

    server = await launch("serve", "--worker", url, "--port", 0).says("/v1")
    body = {"model": "vote(n=4)", "messages": [{"role": "user", "content": "Q"}]}
    request = urllib.request.Request(
        f"{server.out.split()[-1]}/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
        assert json.load(reply)["choices"][0]["message"]["content"].startswith("To Q with seed")
    for program in (server, member):
        program.signal(signal.SIGTERM)
        assert await program.status() == 0

    files = {path.name: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert guarded.url("lab").encode() in (tmp_path / "fleet/evaluation.json").read_bytes()
    assert {"trace.json", "record.jsonl", "evaluation.json"} <= files.keys()
    assert [name for name, content in files.items() if b"hunter2" in content] == []


@pytest.mark.slow
async def test_the_acl_keeps_each_login_to_its_side_and_its_fleet(guarded, launch):
    for url in (guarded.url("lab", login("member")), guarded.url("other", login("client"))):
        with pytest.raises(ConfigError, match=r"refuses to let us write to scaffolding/\w+/clients/.*check its ACL"):
            async with workers.connect(url, wait=3600):
                pass
    impostor = launch("join", guarded.url("lab", login("client")), "--worker", WORKER)
    assert await impostor.status() == 2
    assert "refuses to let us write to scaffolding/lab/members/" in impostor.err


@pytest.mark.slow
@pytest.mark.parametrize("command", [["join"], ["ask", "Q", "--worker"]])
def test_a_wrong_password_exits_2_and_no_broker_exits_1(guarded, held_port, command, capsys):
    model = ["--worker", WORKER] if command == ["join"] else []
    assert main([*command, guarded.url("lab", "client:hunter3") + "?wait=3600", *model]) == 2
    assert main([*command, f"mqtt://client:hunter3@127.0.0.1:{held_port}/lab?wait=0.2", *model]) == 1
    errors = capsys.readouterr().err
    assert "refuses the login" in errors
    assert f"No broker answered at mqtt://127.0.0.1:{held_port}/lab in 0.2 s" in errors
    assert "hunter3" not in errors


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ([], "Give the model to serve"),
        (["--reward", "judge"], "Give the model to serve"),
        (["--worker", "URL"], "cannot serve a fleet"),
        (["--reward", "judge:URL"], "cannot serve a fleet"),
        (["--worker", WORKER, "--name", ""], "--name must be"),
        (["--worker", WORKER, "--drain-seconds", "nan"], "--drain-seconds must be"),
        (["--worker", WORKER, "--model", "x"], "--model applies only to"),
        (["--reward", WORKER], "cannot score"),
    ],
)
def test_a_mistake_in_join_exits_2(broker, flags, advice, capsys):
    assert main(["join", broker.url(), *(flag.replace("URL", broker.url()) for flag in flags)]) == 2
    assert advice in capsys.readouterr().err


@pytest.mark.slow
def test_a_missing_extra_is_named(held_port):
    code = "import sys; sys.modules['aiomqtt'] = None; from scaffolding.apps.cli.main import main; sys.exit(main())"
    url = f"mqtt://127.0.0.1:{held_port}/fleet"
    for arguments in (["join", url, "--worker", WORKER], ["ask", "Q", "--worker", url]):
        done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
        assert (done.returncode, 'pip install ".[mqtt]"' in done.stderr) == (2, True), done.stderr


def test_a_client_imports_no_torch():
    code = "import sys; from scaffolding.workers import MqttWorker; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
async def test_a_vote_on_a_real_model(broker, join_here):
    await join_here(workers.connect(SMOL, device="cpu", dtype="float32", cache_tokens=2048))
    async with Scaffold(workers.connect(broker.url(), model=SMOL, silence=120)) as scaffold:
        prompt = Prompt(text="1 + 1 = 2\n3 + 3 = 6\n1 + 2 = 3\n2 + 2 =")
        sampling = Sampling(temperature=0.3, max_tokens=6, stop="\n")
        result = await scaffold.run(MajorityVote(n=8), prompt, sampling=sampling, seed=1)
    assert (result.answer, len(result.candidates), result.errors) == ("4", 8, ()), result.candidates
    assert result.usage.cached_tokens > 0  # The samples shared their prompt in the member's prefix cache.


@pytest.mark.parametrize("flag", ["--worker SPEC", "--reward SPEC", "--model NAME"])
def test_the_help_names_fleets_and_ray(flag):
    parser = argparse.ArgumentParser(usage="")
    add_worker_flags(parser)
    (text,) = [entry for entry in parser.format_help().split("\n  --") if f"--{entry}".startswith(flag)]
    assert "fleet" in text.lower() and "ray:" in text


@pytest.mark.slow
@pytest.mark.parametrize("generates", [True, False])
async def test_a_member_keeps_the_generators_key_from_its_reward(join, generates):
    async with stub(None) as generator, stub(None, owner="vllm") as reward:
        await join("--reward", reward.url, worker=generates and generator.url, SCAFFOLDING_API_KEY="main")
    sent = [{each.headers.get("Authorization") for each in server.requests} for server in (generator, reward)]
    assert sent == [{"Bearer main"} if generates else set(), {None}]
