"""The cluster that `RayWorker` starts by itself, what it asks of any cluster, and mistakes that need none."""

import asyncio
import ipaddress
import signal
import subprocess
import sys

import psutil
import pytest

from scaffolding import ConfigError, workers
from scaffolding.apps.cli.main import main
from scaffolding.testing import ScriptedWorker
from scaffolding.workers.distributed.ray.resources import ResourceDemand, Resources, plan_resources

from tests.support import need_module, until
from tests.support.servers import free_port
from tests.workers.distributed.ray.helpers import CODE, alive, factory, marked

need_module("ray")

# The tests may be a background job, which ignores Ctrl-C.
PROGRAM = (
    "from scaffolding.apps.cli.main import main; import signal as s; "
    "s.signal(s.SIGINT, s.default_int_handler); exit(main())"
)


@pytest.mark.slow
async def test_it_stays_on_loopback_and_ctrl_c_leaves_nothing(tmp_path):
    command = [sys.executable, "-c", PROGRAM, "ask", "Question 1000", "--worker", f"ray:{CODE}:gated_here", "--json"]
    process = await asyncio.create_subprocess_exec(*command, cwd=tmp_path, stdout=subprocess.PIPE)
    try:
        await until(lambda: marked(tmp_path, "held") or process.returncode is not None)
        family = [(root := psutil.Process(process.pid)), *root.children(recursive=True)]
        sockets = [each for member in family for each in member.net_connections()]
        hosts = [ipaddress.ip_address(end.ip) for each in sockets for end in (each.laddr, each.raddr) if end]
        assert hosts and all((getattr(host, "ipv4_mapped", None) or host).is_loopback for host in hosts)
        (head,) = root.children()
        assert sorted(child.name() for child in head.children()) == ["gcs_server", "raylet"], "no API server"

        (replica,) = [member for member in family if member.pid in marked(tmp_path, "held")]
        replica.suspend()
        process.send_signal(signal.SIGINT)
        assert ((await process.communicate())[0], process.returncode) == (b"", 130)
        await until(lambda: not any(alive(member.pid) for member in family))
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


@pytest.mark.slow
async def test_what_the_machine_can_never_hold_is_refused_and_the_cluster_ends_with_its_last_worker():
    import ray

    before = set(psutil.Process().children(recursive=True))
    async with workers.RayWorker(factory("worker"), gpus=0) as worker:
        with pytest.raises(ConfigError, match=r"needs 1 x \(4096 CPU, 0 GPU\).*other Ray workers take"):
            async with workers.RayWorker(factory("worker"), cpus=4096, gpus=0):
                pass
        assert worker.members and ray.is_initialized()
        started = set(psutil.Process().children(recursive=True)) - before
    assert started and not any(alive(each.pid) for each in started) and not ray.is_initialized()


@pytest.mark.slow
async def test_a_start_cancelled_while_ray_comes_up_leaves_nothing():
    import ray

    before = set(psutil.Process().children())
    starting = asyncio.create_task(workers.RayWorker(factory("worker")).__aenter__())
    await until(lambda: set(psutil.Process().children()) - before)
    starting.cancel()
    await asyncio.wait([starting])
    assert starting.cancelled() and set(psutil.Process().children()) <= before and not ray.is_initialized()


GPUS = [Resources(4, 0), Resources(32, 4), Resources(32, 4)]


@pytest.mark.parametrize(
    ("nodes", "wanted", "sharers", "fixed", "expected"),
    [
        (GPUS, (None, None, None), 1, False, ResourceDemand(8, 1, 1)),
        (GPUS, (None, None, None), 2, False, ResourceDemand(4, 1, 1)),
        (GPUS, (None, None, 0.1), 1, False, ResourceDemand(64, 1, 0.1)),
        (GPUS, (None, 16, None), 1, False, ResourceDemand(4, 16, 1)),
        (GPUS, (None, None, 0), 1, False, ResourceDemand(1, 8, 0)),
        ([Resources(8, 1)], (None, None, 0.5), 2, True, ResourceDemand(1, 1, 0.5)),
        ([Resources(8, 0), Resources(8, 0)], (3, None, None), 1, False, ResourceDemand(3, 4, 0)),
        ([Resources(2, 0)], (8, None, None), 1, True, ResourceDemand(8, 0.25, 0)),
        ([Resources(2, 0)], (8, None, None), 1, False, ResourceDemand(8, 1, 0)),
    ],
)
def test_defaults(nodes, wanted, sharers, fixed, expected):
    assert plan_resources(nodes, *wanted, sharers=sharers, fixed=fixed) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--worker", "ray:"], "ray:MODEL"),
        (["--worker", "ray://127.0.0.1:1"], "--ray-address"),
        (["--worker", "ray:replay:x.jsonl"], "cannot run on Ray"),
        (["--worker", "ray:m", "--replicas", "0"], "at least 1"),
        (["--worker", "ray:m", "--replica-gpus", "1.5"], "whole number"),
        (["--worker", "ray:m", "--replica-gpus", "nan"], "must be a number"),
        (["--worker", "ray:m", "--reward-replicas", "2"], "--reward-replicas applies only"),
        (["--worker", f"{CODE}:worker", "--replicas", "2"], "--replicas applies only"),
        (["--worker", f"ray:{CODE}:worker", "--dtype", "float32"], "--dtype applies only"),
        (["--worker", "ray:m", "--ray-address", "ray://secret@127.0.0.1:1"], "HOST:PORT"),
        (["--worker", "ray:m", "--ray-address", "127.0.0.1:{port}"], "No Ray cluster answers"),
    ],
)
def test_mistakes(flags, message, capsys):
    assert main(["ask", "Well?", *(flag.replace("{port}", str(free_port())) for flag in flags)]) == 2
    error = capsys.readouterr().err
    assert message in error and "secret" not in error


def test_a_worker_is_made_on_its_replica():
    with pytest.raises(ConfigError, match="makes its own"):
        workers.RayWorker(ScriptedWorker("a"))
    with pytest.raises(ConfigError, match="set dtype in the factory"):
        workers.RayWorker(factory("worker"), dtype="float32")


def test_folders_are_sent_to_another_cluster_as_absolute_paths(tmp_path, monkeypatch):
    from scaffolding.workers.distributed.ray.worker import _with_absolute_paths

    monkeypatch.chdir(tmp_path)
    for name in ("base", "a"):
        (tmp_path / name).mkdir()
    options, absolute = ({"adapters": {"a": folder, "hub": "someone/lora"}} for folder in ("a", f"{tmp_path}/a"))
    assert _with_absolute_paths("base", options) == (f"{tmp_path}/base", absolute)
    assert _with_absolute_paths("transformers:base", {}) == (f"transformers:{tmp_path}/base", {})
    for spec in ("someone/model", "transformers:someone/model", "http://127.0.0.1:1/v1"):
        assert _with_absolute_paths(spec, {}) == (spec, {})


def test_a_missing_extra_is_named():
    program = f"import sys; sys.modules['ray'] = None; {PROGRAM}"
    done = subprocess.run([sys.executable, "-c", program, "ask", "?", "--worker", "ray:m"], capture_output=True)
    assert done.returncode == 2 and b'".[ray]"' in done.stderr
