"""`RayWorker` on a real cluster: the contract, a real model, faults, and the commands."""

import asyncio
import importlib
import json
import os
import signal
import subprocess
import sys
import threading
import urllib.request
from functools import partial

import pytest

from scaffolding import ConfigError, Sampling, Scaffold, WorkerError, WorkerUnavailable, workers
from scaffolding.apps.cli.main import main
from scaffolding.apps.user_code import load
from scaffolding.controllers import MajorityVote, Sample
from scaffolding.testing import ScriptedWorker, check_worker
from scaffolding.workers.common import hub
from scaffolding.workers.common.model_files import ModelFiles
from scaffolding.workers.distributed.rpc import Timeouts
from scaffolding.workers.distributed.rpc import client as rpc_client

from tests.support import SMOL, need_module, until
from tests.support.faults import FaultRun
from tests.support.servers import serving
from tests.workers.distributed.ray.helpers import CODE, CPUS, alive, factory, marked, pid_of, pids

need_module("ray")
pytestmark = pytest.mark.usefixtures("address")
WORKER = f"ray:{CODE}:worker"


@pytest.mark.slow
async def test_a_real_model_keeps_the_contract_and_votes():
    async with workers.connect(f"ray:{SMOL}", cpus=1, dtype="float32") as worker:
        await check_worker(worker)
        async with Scaffold(worker) as scaffold:
            sampling = Sampling(temperature=0.3, max_tokens=16)
            turns = ["What is 3 + 4?", "The answer is 7.", "What is 2 + 2?"]
            chat = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
            result = await scaffold.run(MajorityVote(n=4), chat, sampling=sampling, seed=1)
        assert worker.name == SMOL
        assert await worker.model_identity() == ModelFiles(hub.fetch(SMOL, weights=True)).identity()
    assert (result.answer, result.errors, result.usage.samples) == ("4", (), 4)
    assert result.usage.cached_tokens > 0


@pytest.mark.slow
async def test_a_reward_keeps_the_contract():
    await check_worker(workers.RayWorker(factory("length"), reward=True, cpus=1))


@pytest.mark.slow
async def test_a_killed_replica_loses_no_task_and_comes_back(tmp_path):
    async with workers.RayWorker(factory("Gated", tmp_path), replicas=2, cpus=1) as worker:
        first = pids(worker)

        async def kill():
            await until(lambda: marked(tmp_path, "held"))
            os.kill(victim := min(marked(tmp_path, "held")), signal.SIGKILL)
            await until(lambda: len(pids(worker) - {victim}) == 2)
            (tmp_path / "go").touch()

        run = await FaultRun(worker).check({200: kill})
        last = pids(worker)
    assert run.retried and len(first) == 2 and len(last - first) == 1
    assert set(map(pid_of, run.workers)) == first | last
    assert marked(tmp_path, "closed") == last
    await until(lambda: not any(map(alive, last)))


@pytest.mark.slow
async def test_a_frozen_replica_leaves_rejoins_and_is_not_left_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(rpc_client, "Timeouts", partial(Timeouts, heartbeat=0.25, silence=3))
    monkeypatch.setattr("scaffolding.workers.distributed.ray.supervisor._CLOSE_SECONDS", 0.5)
    async with workers.RayWorker(factory("Gated", tmp_path), replicas=2, cpus=1) as worker:
        both = pids(worker)

        async def freeze():
            await until(lambda: marked(tmp_path, "held"))
            os.kill(min(marked(tmp_path, "held")), signal.SIGSTOP)
            (tmp_path / "go").touch()

        run = await FaultRun(worker).check({200: freeze})
        (frozen,) = both - pids(worker)
        assert run.retried
        os.kill(frozen, signal.SIGCONT)
        await until(lambda: pids(worker) == both)
        os.kill(frozen, signal.SIGSTOP)
    await until(lambda: not any(map(alive, both)))


@pytest.mark.slow
async def test_a_replica_joins_mid_run_when_ray_finds_it_a_place(tmp_path):
    import ray

    await until(lambda: ray.available_resources().get("CPU") == CPUS)
    occupant = workers.RayWorker(lambda: ScriptedWorker("here"), cpus=CPUS - 1)
    await occupant.start()
    try:
        await until(lambda: ray.available_resources().get("CPU") == 1)
        async with workers.RayWorker(factory("Gated", tmp_path), replicas=2, cpus=1) as worker:
            assert len(worker.members) == 1

            async def add():
                await occupant.close()
                await worker.wait_for_members(2)
                (tmp_path / "go").touch()

            run = await FaultRun(worker).check({200: add})
            assert set(map(pid_of, run.workers)) == pids(worker) and len(run.workers) == 2 and not run.retried
    finally:
        await occupant.close()
    assert ray.is_initialized(), "it shut down a Ray that it had not started"


@pytest.mark.slow
async def test_a_dead_worker_gets_a_new_process_even_if_a_load_fails(tmp_path):
    async with Scaffold(workers.RayWorker(factory("Mortal", tmp_path), cpus=1)) as scaffold:
        assert (await scaffold.run(Sample(), "Who is there?")).text == "life 2"


async def test_threads_follow_the_declared_cpus_and_cancelling_reaches_the_replica(tmp_path):
    spec = f"{CODE}:threads"
    roles = {"other": workers.RayWorker(lambda: ScriptedWorker(load(spec)), cpus=3)}

    async def controller(ctx, prompt):
        held = asyncio.ensure_future(ctx.generate(prompt))
        await until(lambda: marked(tmp_path, "held"))
        held.cancel()
        await until(lambda: marked(tmp_path, "cancelled"))
        return await ctx.generate(prompt, role="other")

    async with Scaffold(workers.RayWorker(factory("Gated", tmp_path), cpus=1), roles=roles) as scaffold:
        assert (await scaffold.run(controller, "Question 1000")).text == "3 threads, GPUs ''"


def holding(value):
    return lambda: value


@pytest.mark.parametrize(
    ("model", "options", "kind", "message"),
    [
        (factory("worker"), {"gpus": 1, "wait": 0.5}, WorkerUnavailable, r"1 x \(1 CPU, 1 GPU\).* has 4 CPU, 0 GPU"),
        (factory("wroker"), {}, ConfigError, "failed to load: .* Did you mean 'worker'"),
        (lambda: os._exit(1), {}, WorkerError, "died while loading"),
        (holding(threading.Lock()), {}, ConfigError, "inside the factory"),
        (factory("worker"), {"address": "127.0.0.1:1"}, ConfigError, "cannot also join 127.0.0.1:1"),
    ],
    ids=["no place", "a mistake", "a crash", "not sendable", "two clusters"],
)
@pytest.mark.slow
async def test_a_start_that_cannot_succeed_says_why(model, options, kind, message):
    with pytest.raises(kind, match=message):
        async with workers.RayWorker(model, **options):
            pass


@pytest.mark.slow
async def test_a_factory_that_the_replica_cannot_import_is_named(tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("def make(): ...")
    monkeypatch.syspath_prepend(tmp_path)  # Ray gave the actors our path earlier, when we joined the cluster.
    with pytest.raises(WorkerError, match="No module named 'only_here'"):
        async with workers.RayWorker(importlib.import_module("only_here").make):
            pass


@pytest.mark.slow
def test_ask_joins_the_cluster_in_the_environment_and_leaves_it_running(address):
    import ray

    flags = ["--worker", WORKER, "--reward", f"ray:{CODE}:length", "--controller", "best_of_n(n=8)", "--json"]
    command = [sys.executable, "-m", "scaffolding", "ask", "Well?", *flags]
    jobs = len(ray._private.state.jobs())
    done = subprocess.run(command, env=os.environ | {"RAY_ADDRESS": address}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert [each["score"] for each in result["candidates"]] == [len(each["text"]) for each in result["candidates"]]
    assert (result["answer"], len(result["candidates"])) == ("42", 8)
    assert len(ray._private.state.jobs()) == jobs + 1


@pytest.mark.slow
def test_eval_resumes_with_other_replicas(address, tmp_path, capsys):
    rows = [{"question": f"Number {gold}?", "answer": gold} for gold in ("42", "7")]
    (file := tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = ["eval", str(file), "--out", str(tmp_path / "out"), "--worker", WORKER, "--json"]
    assert main([*command, "--limit", "1"]) == 0
    assert json.loads(capsys.readouterr().out)["runs"][0]["questions"] == 1
    assert main([*command, "--replicas", "2", "--replica-gpus", "0", "--ray-address", address]) == 0
    (run,) = json.loads(capsys.readouterr().out)["runs"]
    assert (run["questions"], run["accuracy"]) == (2, 0.5)
    assert list(json.loads((tmp_path / "out" / "evaluation.json").read_text())["files"]) == [CODE]


@pytest.mark.slow
def test_bench(tmp_path, capsys):
    (file := tmp_path / "job.jsonl").write_text('{"prompt": "Well?", "output_tokens": 3}\n' * 5)
    assert main(["bench", "--dataset", str(file), "--repeats", "1", "--worker", WORKER, "--json"]) == 0
    (measurement,) = json.loads(capsys.readouterr().out)["measurements"]
    assert measurement["usage"]["completion_tokens"] == 15


@pytest.mark.slow
def test_serve(address):
    flags = ["--host", "127.0.0.1", "--port", "{port}", "--worker", WORKER, "--ray-address", address]
    with serving(sys.executable, "-m", "scaffolding", "serve", *flags, seconds=90) as server:
        body = json.dumps({"model": "ScriptedWorker", "messages": [{"role": "user", "content": "Well?"}]}).encode()
        request = urllib.request.Request(
            f"{server.url}/v1/chat/completions", body, {"Content-Type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            assert json.load(reply)["choices"][0]["message"]["content"].endswith("the answer is 42")
        server.process.terminate()
        assert server.process.wait(60) == 0, server.output()
