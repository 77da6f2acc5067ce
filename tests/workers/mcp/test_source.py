"""McpTools against a server made with the official SDK, over both transports."""

import asyncio
import json
import subprocess
import sys
import traceback
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from scaffolding import ConfigError, Scaffold, ScaffoldClosed, WorkerError
from scaffolding.controllers import Agent, MajorityVote
from scaffolding.testing import ScriptedWorker

from tests.support import need_module, until
from tests.tools.helpers import add, asking, call, replies, results, run, tool_spans

need_module("mcp")
from scaffolding.workers import McpTools  # noqa: E402

SCRIPT = Path(__file__).with_name("server.py")
SECRET = "right-token"


class Server:
    def __init__(self, transport, log):
        self.command, self._log, self.process = [sys.executable, str(SCRIPT), str(log)], log, None
        log.touch()
        if transport == "http":
            self.process = subprocess.Popen([*self.command, "http"], stdout=subprocess.PIPE, text=True)
            self.url = f"http://127.0.0.1:{int(self.process.stdout.readline())}/mcp"

    def tools(self, **options):
        if self.process:
            return McpTools(self.url, **{"headers": {"Authorization": f"Bearer {SECRET}"}} | options)
        return McpTools(self.command, env={"API_KEY": SECRET}, **options)

    def pids(self, event):
        return [int(line.split()[1]) for line in self._log.read_text().splitlines() if line.startswith(event)]

    def left(self):
        """Those of the processes that McpTools is to end that still run."""
        running = []
        for pid in [] if self.process else self.pids(""):
            with suppress(psutil.NoSuchProcess):
                if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                    running.append(process)
        return running


@pytest.fixture(params=["stdio", "http"])
def server(request, tmp_path):
    before = set(psutil.Process().children())
    server = Server(request.param, tmp_path / "log")
    yield server
    if server.process:
        server.process.kill()
        server.process.communicate()
    left = server.left()
    for process in left:
        process.kill()
    assert not left
    assert not [child for child in set(psutil.Process().children()) - before if str(SCRIPT) in child.cmdline()]


def only(transport):
    return pytest.mark.parametrize("server", [transport], indirect=True)


def as_asked():
    """A model that calls the tool that the question names."""
    return ScriptedWorker(lambda task: (results(task.prompt) or [call(task.prompt.question)])[0])


async def test_one_server_serves_all_runs_beside_functions(server):
    agent = Agent(tools=[add, server.tools(prefix="far_", only=["add", "picture"])])
    worker = asking(call("far_picture"), call("far_add", a="x"), call("add", a=1), call("far_add", a=40, b=2))
    async with Scaffold(worker) as scaffold:
        assert server.process or not server.pids("started")
        outcomes = await asyncio.gather(*(scaffold.run(MajorityVote(agent, n=3), "Q?") for _ in range(2)))
    assert [(result.answer, result.usage.tool_calls) for result in outcomes] == [("42", 12)] * 2
    picture, wrong, *sums = results(outcomes[0].candidate.prompt)
    assert picture == "A dot\n[Content of type image is left out: only text can be shown.]"
    assert (wrong.startswith("Error: "), "valid integer" in wrong, sums) == (True, True, ["2", "42"])
    offered = worker.tasks[0].prompt.tools
    assert [spec.name for spec in offered] == ["add", "far_add", "far_picture"]
    assert (offered[1].description, json.loads(offered[1].parameters)["required"]) == ("Add two numbers.", ["a", "b"])
    assert len(server.pids("started")) == 1


@pytest.mark.slow
async def test_secrets_stay_out_even_if_the_server_repeats_them(server, caplog):
    caplog.set_level("INFO")
    agent = Agent(tools=[server.tools()])
    result = await run(agent, asking(call("leak", fail=False), call("leak", fail=True)))
    plain, failed = results(result.candidate.prompt)
    assert (plain, failed.endswith("I hold ***")) == ("I hold ***", True)
    assert SECRET not in f"{agent}{result.model_dump_json()}{traceback.format_exception(result.errors[0])}{caplog.text}"


@pytest.mark.slow
async def test_a_timeout_and_a_cancellation_reach_the_server_which_lives_on(server):
    tools = server.tools()
    async with Scaffold(as_asked()) as scaffold:
        running = asyncio.create_task(scaffold.run(Agent(tools=[tools]), "hang"))
        await until(lambda: server.pids("hanging"))
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        await until(lambda: server.pids("cancelled"))

        tools.timeout = 0.2
        assert (await scaffold.run(Agent(tools=[tools]), "hang")).text == "Error: hang timed out after 0.2 seconds."
        await until(lambda: len(server.pids("cancelled")) == len(server.pids("hanging")))
        tools.timeout = 60
        assert (await scaffold.run(Agent(tools=[tools]), "picture")).text.startswith("A dot")
    assert len(server.pids("started")) == 1


@pytest.mark.slow
async def test_a_dying_server_fails_the_call_once_and_a_command_starts_again(server):
    agent = Agent(tools=[server.tools()])
    async with Scaffold(as_asked()) as scaffold:
        if not server.process:
            await scaffold.run(agent, "spawn")
        result = await scaffold.run(agent, "die")
        assert result.text == "Error: The connection to the server of die was lost."
        assert tool_spans(result)[0].attempts == 1
        await until(lambda: not server.left())
        if not server.process:
            assert (await scaffold.run(agent, "picture")).text.startswith("A dot")
            assert len(server.pids("started")) == 2


@only("stdio")
@pytest.mark.slow
async def test_a_repeatable_call_outlives_its_server(server):
    agent = Agent(tools=[server.tools(repeatable=["picture"])])
    async with Scaffold(as_asked()) as scaffold:
        await scaffold.run(agent, "picture")
        server.left()[0].kill()
        result = await scaffold.run(agent, "picture")
    assert (result.text[:5], tool_spans(result)[0].attempts, result.errors) == ("A dot", 2, ())


@only("stdio")
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.slow
async def test_the_servers_children_end_with_the_scaffold(server, frozen):
    agent = Agent(tools=[server.tools()])
    async with Scaffold(as_asked()) as scaffold:
        await scaffold.run(agent, "spawn")
        assert len(server.left()) == 3
        running = asyncio.create_task(scaffold.run(agent, "freeze" if frozen else "hang"))
        await until(lambda: server.pids("frozen" if frozen else "hanging"))
    assert not server.left()
    with pytest.raises(ScaffoldClosed):
        await running


@only("stdio")
@pytest.mark.slow
async def test_they_also_end_when_our_process_is_killed(server):
    program = """
import sys
from scaffolding import Scaffold, ToolCall
from scaffolding.controllers import Agent
from scaffolding.testing import ScriptedWorker
from scaffolding.workers import McpTools
worker = ScriptedWorker([ToolCall(name=name, arguments="") for name in ("spawn", "freeze")])
Scaffold(worker).run_sync(Agent(tools=[McpTools(sys.argv[1:])]), "Q?")
"""
    user = await asyncio.create_subprocess_exec(sys.executable, "-c", program, *server.command)
    try:
        await until(lambda: server.pids("frozen"))
        assert len(set(server.left())) == 3
    finally:
        user.kill()
        await user.wait()
    await until(lambda: not server.left())


@only("http")
@pytest.mark.slow
async def test_mistakes_that_only_the_server_can_show(server):
    with pytest.raises(ConfigError, match=r"Two tools are named 'add', from Tool\(add\) and McpTools\(http://127"):
        await replies([add, server.tools()], call("add", a=1))
    with pytest.raises(ConfigError, match=r"has no tool named 'sub'\. It has: \['add'"):
        await replies([server.tools(only=["sub"])], call("add", a=1))
    with pytest.raises(WorkerError, match=r"did not start.*HTTP status 401") as refusal:
        await replies([server.tools(headers={"Authorization": "Bearer wrong-token"})], call("add", a=1))
    assert "wrong-token" not in "".join(traceback.format_exception(refusal.value, limit=0))


async def test_a_command_that_fails_to_start_shows_its_stderr_without_secrets():
    """Its child inherits the pipe, which would hide its exit."""
    tools = McpTools(["sh", "-c", 'sleep 600 & echo "bad key $API_KEY" >&2'], env={"API_KEY": SECRET})
    with pytest.raises(WorkerError, match=r"sh did not start: ConnectionClosed.*stderr ends with 'bad key \*\*\*'"):
        await run(MajorityVote(Agent(tools=[tools]), n=2), as_asked())


async def test_plain_settings_are_not_taken_for_secrets(tmp_path):
    env = {"USE_KEY": "1", "MAX_TOKENS": "4096", "ROOT": str(tmp_path), "DB_PASSWORD": "abcd", "DSN": "me:pw@there"}
    tools = McpTools(["sh", "-c", "echo " + " ".join(f"${name}" for name in env) + " >&2"], env=env)
    with pytest.raises(WorkerError) as failure:
        await run(Agent(tools=[tools]), as_asked())
    assert str(failure.value).endswith(f"'1 4096 {tmp_path} *** ***'")


async def test_a_command_that_never_answers_is_ended(tmp_path):
    tools = McpTools(["sh", "-c", "echo $$ > pid; cat > input"], cwd=tmp_path, start_timeout=0.5)
    with pytest.raises(WorkerError, match=r"did not answer within start_timeout=0\.5"):
        await run(Agent(tools=[tools]), as_asked())
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize(
    ("target", "options", "advice"),
    [
        (f"server --key {SECRET}", {}, "a command as a list"),
        ([], {}, "a command as a list"),
        (["no-such-program", SECRET], {}, "'no-such-program' was not found"),
        (["sh"], {"env": {"KEY": None}}, "env must map strings to strings"),
        (["sh"], {"headers": {"Key": SECRET}}, "A command takes env"),
        (["sh"], {"only": "add"}, "only must be a list"),
        ("http://127.0.0.1/mcp", {"headers": {"Key": f"{SECRET}\n"}}, "'Key' must be printable"),
    ],
)
def test_a_mistake_is_named_without_its_secret(target, options, advice):
    with pytest.raises(ConfigError, match=advice) as refusal:
        McpTools(target, **options)
    assert SECRET not in str(refusal.value)


def test_a_missing_sdk_names_the_extra():
    program = "import sys; sys.modules['mcp'] = None; from scaffolding.workers import McpTools"
    assert (
        'pip install ".[mcp]"' in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    )
