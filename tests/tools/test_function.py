"""Functions as tools, and their way through the scheduler."""

import asyncio
import gc
import json
import subprocess
import sys
import threading
import weakref
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from scaffolding import Budget, ConfigError, Prompt, Scaffold, ScaffoldClosed, Tool, ToolCall, Trace
from scaffolding.controllers import Agent, MajorityVote
from scaffolding.testing import ScriptedWorker

from tests.support import until
from tests.tools.helpers import add, asking, call, replies, results, run, tool_spans


class Point(BaseModel):
    x: float
    y: float


def test_the_schema_comes_from_the_signature():
    def find(
        key: str, schema: Annotated[str, Field(description="Where")], _n: int = Field(3, ge=1), *, by: Literal["a", "b"]
    ):
        """Find things."""

    (spec,) = Tool(partial(find, key="hush")).specs
    assert (spec.name, spec.description) == ("find", "Find things.")
    assert json.loads(Tool(partial(find, "hush")).specs[0].parameters) == json.loads(spec.parameters)
    assert json.loads(spec.parameters) == {
        "type": "object",
        "additionalProperties": False,
        "required": ["schema", "by"],
        "properties": {
            "schema": {"type": "string", "description": "Where"},
            "_n": {"type": "integer", "default": 3, "minimum": 1},
            "by": {"type": "string", "enum": ["a", "b"]},
        },
    }


async def test_arguments_arrive_as_their_types_and_results_leave_as_json():
    async def mirror(point: "Point", /) -> Point:
        return Point(x=point.y, y=point.x)

    @dataclass
    class Store:  # callable, and not hashable
        def __call__(self):
            return {"é": [None, True]}

    calls = call("mirror", point={"x": 1, "y": 2}), ToolCall(name="Store", arguments=""), call("add", a="4")
    assert await replies([mirror, Store(), add], *calls) == ['{"x":2.0,"y":1.0}', '{"é":[null,true]}', "5"]


def untyped(a): ...
def variadic(*a: int): ...
def opaque(a: threading.Thread): ...
def unresolved(a: "Nowhere"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: Tool(untyped), "parameter a of the tool untyped needs a type annotation"),
        (lambda: Tool(variadic), "name each parameter"),
        (lambda: Tool(opaque), "JSON cannot express.*Thread"),
        (lambda: Tool(unresolved), "Nowhere"),
        (lambda: Tool(lambda: 1), r"Tool\(name="),
        (lambda: Tool(add, timeout=float("nan")), "timeout must be"),
        (lambda: Tool(add, concurrency=0), "concurrency must be"),
        (lambda: Agent(tools=["add"]), "A tool is a function"),
        (lambda: Agent(tools=add), "must be a list"),
        (lambda: Agent(tools=[]), "at least one tool"),
        (lambda: Agent(tools=[add, Tool(add)]), "Two tools are named 'add'"),
        (lambda: Agent(tools=[add], max_turns=1), "max_turns must be"),
        (lambda: Budget(tool_calls=-1), "tool_calls"),
    ],
)
def test_a_mistake_is_named_at_once(make, advice):
    with pytest.raises(ConfigError, match=advice):
        make()


async def test_every_kind_of_failure_goes_back_to_the_model_and_into_errors():
    def divide(by: int):
        return 1 / by

    def leave():
        sys.exit(2)

    async def hang():
        await asyncio.Event().wait()

    async def orphaned():
        future = asyncio.Future()
        future.cancel()
        await future

    calls = [call("divide", by=0), call("leave"), call("hang"), call("orphaned"), call("nope"), call("add", a="x", c=1)]
    calls += [ToolCall(name="add", arguments="{a"), call("add", a=1)]
    result = await run(Agent(tools=[add, divide, leave, Tool(hang, timeout=0.01), orphaned]), asking(*calls))
    *told, extra, malformed, good = results(result.candidate.prompt)
    assert told == [
        "Error: divide raised ZeroDivisionError: division by zero",
        "Error: leave raised SystemExit: 2",
        "Error: hang timed out after 0.01 seconds.",
        "Error: orphaned was cancelled.",
        "Error: There is no tool named 'nope'. The tools are: add, divide, leave, hang, orphaned.",
    ]
    assert "a: Input should be a valid integer" in extra
    assert "c: Extra inputs" in extra
    assert malformed.startswith("Error: Wrong arguments for add. Invalid JSON")
    assert (good, result.answer, result.usage.tool_calls, len(result.errors)) == ("2", "2", 5, 7)
    assert any(isinstance(error.__cause__, ZeroDivisionError) for error in result.errors)
    assert [span.status for span in tool_spans(result)] == ["failed"] * 7 + ["ok"]


@settings(max_examples=40)
@given(st.text(st.characters(), max_size=8) | st.just("add"), st.text(st.sampled_from('{}[]":,ab1-e\\ \ud800')))
def test_no_call_that_a_model_writes_ends_the_run(name, arguments):
    wild = ToolCall.model_construct(id="1", name=name, arguments=arguments)
    (told,) = asyncio.run(replies([add], wild))
    assert told.encode().startswith(b"Error: ") or int(told) == add(**json.loads(arguments))


async def test_output_and_errors_are_cut_to_the_limit():
    def echo(n: int, fail: bool = False):
        if fail:
            raise ValueError("x" * n)
        return "\udc80" + "x" * (n - 1)

    calls = call("echo", n=10), call("echo", n=11), call("echo", n=1000, fail=True)
    assert await replies([Tool(echo, max_output=10)], *calls) == [
        "?xxxxxxxxx",
        "?xxxxxxxxx\n[Cut off after 10 of 11 characters.]",
        "Error: echo raise\n[Cut off after 10 of 1024 characters.]",
    ]


@pytest.mark.parametrize(
    ("repeatable", "fault", "attempts"), [(False, ConnectionError, 1), (True, ConnectionError, 2), (True, KeyError, 1)]
)
async def test_only_a_passing_fault_of_a_repeatable_tool_is_tried_again(repeatable, fault, attempts):
    seen = []

    async def flaky():
        seen.append(1)
        if len(seen) == 1:
            raise fault
        return 7

    result = await run(Agent(tools=[Tool(flaky, repeatable=repeatable)]), asking(call("flaky")))
    assert (len(seen), tool_spans(result)[0].attempts, result.usage.tool_calls) == (attempts, attempts, 1)
    assert (results(result.candidate.prompt) == ["7"]) == (attempts == 2)


async def test_runs_share_a_tools_slots_and_take_turns():
    order, gate = [], asyncio.Event()

    async def note(who: str):
        order.append(who)
        await gate.wait()

    agent = Agent(tools=[Tool(note, concurrency=2)])
    worker = ScriptedWorker(lambda task: "1" if results(task.prompt) else call("note", who=task.prompt.question))
    async with Scaffold(worker) as scaffold:
        large = asyncio.create_task(scaffold.run(MajorityVote(agent, n=20), "large"))
        await until(lambda: order)
        pool = scaffold._scheduler.tool_pool(agent.tools[0])
        await until(lambda: pool.queued == 18)
        small = asyncio.create_task(scaffold.run(agent, "small"))
        await until(lambda: pool.queued == 19)
        assert order == ["large"] * 2
        gate.set()
        await asyncio.gather(large, small)
    assert (order.index("small"), len(order)) == (3, 21)


async def test_an_abandoned_thread_still_counts_against_concurrency():
    entered, gate = [], threading.Event()

    def stuck():
        entered.append(1)
        return gate.wait()

    tool = Tool(stuck, concurrency=1, timeout=0.05)
    try:
        assert await replies([tool], call("stuck"), call("stuck")) == ["Error: stuck timed out after 0.05 seconds."] * 2
        await until(lambda: entered)
        assert len(entered) == 1
    finally:
        gate.set()
    tool.timeout = 60
    assert await replies([tool], call("stuck")) == ["true"]


def test_a_hung_sync_tool_does_not_delay_exit():
    program = """
import threading
from scaffolding import Scaffold, Tool, ToolCall
from scaffolding.controllers import Agent
from scaffolding.testing import ScriptedWorker
def hang(): threading.Event().wait()
with Scaffold(ScriptedWorker([ToolCall(name="hang", arguments="{}"), "It is 4"])) as scaffold:
    print(scaffold.run_sync(Agent(tools=[Tool(hang, timeout=0.05)]), "Q?").answer)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "4\n", "")


@pytest.mark.parametrize("closing", [False, True])
async def test_cancellation_reaches_the_tool(closing):
    states = []

    async def hang():
        states.append("in")
        try:
            await asyncio.Event().wait()
        finally:
            states.append("out")

    async with Scaffold(asking(call("hang"), call("hang"))) as scaffold:
        running = asyncio.create_task(scaffold.run(Agent(tools=[hang]), "Q?"))
        await until(lambda: len(states) == 2)
        await scaffold.close() if closing else running.cancel()
        with pytest.raises(ScaffoldClosed if closing else asyncio.CancelledError):
            await running
        assert states == ["in", "in", "out", "out"]


@pytest.mark.parametrize(("outer", "inner", "made"), [(5, 2, 5), (50, 2, 6), (0, 2, 0), (None, None, 9)])
async def test_budgets_of_calls_nest(outer, inner, made):
    seen = []

    async def note():
        seen.append(1)

    async def three(ctx, prompt):
        return (await ctx.gather(Agent(tools=[note]), [prompt] * 3, budget=Budget(tool_calls=inner)))[0]

    result = await run(three, asking(*[call("note")] * 3), budget=Budget(tool_calls=outer))
    assert (len(seen), result.usage.tool_calls, result.errors) == (made, made, ())
    assert result.stop_reason == ("done" if outer is None else "budget")


async def test_a_controller_can_run_the_loop_itself_and_the_trace_links_it():
    async def once(ctx, prompt):
        turn = await ctx.generate(Prompt(prompt.messages, tools=await ctx.list_tools([add])))
        (asked,) = turn.tool_calls
        return await ctx.generate(turn.reply(await ctx.call_tool(asked, [add]), role="tool", tool_call_id=asked.id))

    result = await run(once, asking(call("add", a=2, b=3)))
    _, first, tool, second = result.trace.spans
    assert (tool.kind, tool.name, tool.prompt, tool.text) == ("tool", "add", '{"a": 2, "b": 3}', "5")
    assert tool.source == second.source == first.id
    assert Trace.model_validate_json(result.trace.model_dump_json()) == result.trace


async def test_a_scaffold_does_not_keep_the_tools_of_finished_runs():
    async with Scaffold(asking(call("add", a=1))) as scaffold:
        tool = Tool(add)
        assert (await scaffold.run(Agent(tools=[tool]), "Q?")).answer == "2"
        kept = weakref.ref(tool)
        del tool
        await asyncio.sleep(0)
        gc.collect()
        assert kept() is None
