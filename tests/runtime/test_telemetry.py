"""OpenTelemetry spans, through the real SDK."""

import asyncio
import json
import subprocess
import sys

import pytest

from scaffolding import Budget, BudgetExceeded, Prompt, Sampling, Scaffold, ToolCall, ToolSpec, WorkerError
from scaffolding.controllers import Agent, BestOfN, MajorityVote, Sample
from scaffolding.testing import ScriptedWorker

from tests.support import need_module, until
from tests.support.telemetry import CONTENT, ended_fixture  # noqa: F401

need_module("opentelemetry.sdk")

from opentelemetry import trace  # noqa: E402

ERROR = trace.StatusCode.ERROR


def own_span(name):
    return trace.get_tracer("test").start_as_current_span(name)


def ancestry(span, spans):
    by_id = {each.context.span_id: each for each in spans}
    return [span.name, *(ancestry(by_id[span.parent.span_id], spans) if span.parent else ())]


def test_spans_nest_under_the_callers_and_around_a_rewards(ended):
    def reward(candidate):
        with own_span("lookup"):
            return 0.5

    with Scaffold(ScriptedWorker("It is 4"), reward) as scaffold, own_span("caller"):
        scaffold.run_sync(BestOfN(n=2), "Two and two?", sampling=Sampling(max_tokens=9, top_p=0.5), seed=3)
    chats, (run,) = ended("chat"), ended("invoke_workflow")
    assert [ancestry(chat, ended())[-2:] for chat in chats] == [["invoke_workflow BestOfN", "caller"]] * 2
    assert [ancestry(span, ended())[1] for span in ended("lookup")] == ["score reward"] * 2
    assert (chats[0].name, chats[0].kind) == ("chat ScriptedWorker", trace.SpanKind.CLIENT)
    assert {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "ScriptedWorker",
        "gen_ai.request.max_tokens": 9,
        "gen_ai.request.top_p": 0.5,
        "gen_ai.usage.input_tokens": 3,
        "gen_ai.usage.output_tokens": 3,
        "gen_ai.response.finish_reasons": ("stop",),
    }.items() <= chats[0].attributes.items()
    assert [span.attributes["scaffolding.score"] for span in ended("score reward")] == [0.5, 0.5]
    assert (run.attributes["scaffolding.usage.completion_tokens"], run.attributes["scaffolding.seed"]) == (6, "3")


async def test_each_item_of_a_map_is_a_trace(ended):
    async with Scaffold(ScriptedWorker("4")) as scaffold:
        assert len([result async for result in scaffold.map(Sample(), ["A", Prompt(text="B")])]) == 2
    generations = [*ended("chat"), *ended("text_completion")]
    assert [ancestry(span, ended())[1:] for span in generations] == [["invoke_workflow Sample"]] * 2
    assert len({span.context.trace_id for span in generations}) == 2


async def test_a_failure_is_marked_and_no_text_is_exported(ended):
    async with Scaffold(ScriptedWorker(["private 77777", WorkerError("about the private question")])) as scaffold:
        prompt = Prompt("A private question", tools=[ToolSpec("add", "private")])
        await scaffold.run(MajorityVote(n=2), prompt, sampling=Sampling(stop="private stop"), kind="text")
    marks = {(span.status.status_code == ERROR, span.attributes.get("error.type")) for span in ended("chat")}
    assert marks == {(False, None), (True, "WorkerError")}
    assert ended("invoke_workflow")[0].status.is_ok
    assert [span.name for span in ended() if "private" in span.to_json()] == []


async def test_text_on_opting_in(ended, monkeypatch):
    monkeypatch.setenv(CONTENT, "true")
    call = ToolCall(id="c", name="add", arguments="{}")
    async with Scaffold(ScriptedWorker([["Adding \ud800", call]])) as scaffold:
        await scaffold.run(Sample(), Prompt("Añade", tools=[ToolSpec("add")]))
    said = ended("chat")[0].attributes
    assert json.loads(said["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [{"type": "text", "content": "Añade"}]}
    ]
    parts = [{"type": "text", "content": "Adding \ud800"}, {"type": "tool_call", **dict(call)}]
    assert json.loads(said["gen_ai.output.messages"].encode()) == [
        {"role": "assistant", "parts": parts, "finish_reason": "tool_call"}
    ]
    assert [tool["name"] for tool in json.loads(said["gen_ai.tool.definitions"])] == ["add"]


@pytest.mark.parametrize("content", [False, True])
async def test_tool_calls(ended, monkeypatch, content):
    def halve(number: int) -> float:
        with own_span("arithmetic"):
            return 1 / number

    monkeypatch.setenv(CONTENT, str(content))
    calls = [ToolCall(name="halve", arguments=f'{{"number": {number}}}') for number in (2, 0)]
    async with Scaffold(ScriptedWorker([calls, "0.5"])) as scaffold:
        await scaffold.run(MajorityVote(Agent(tools=[halve]), n=1), "Q")
    chain = ["arithmetic", "execute_tool halve", "invoke_agent Agent", "invoke_workflow MajorityVote"]
    assert [ancestry(span, ended()) for span in ended("arithmetic")] == [chain] * 2
    good, bad = sorted(ended("execute_tool"), key=lambda span: span.status.status_code == ERROR)
    assert (good.status.is_ok, bad.status.is_ok, bad.attributes["gen_ai.tool.name"]) == (True, False, "halve")
    said = [good.attributes.get(f"gen_ai.tool.call.{part}") for part in ("arguments", "result")]
    assert said == (['{"number": 2}', "0.5"] if content else [None, None])
    assert ("division by zero" in bad.status.description) == content


async def test_cancellation_and_a_spent_budget_end_every_span(ended, caplog):
    worker = ScriptedWorker("never", delay=3600)
    async with Scaffold(worker) as scaffold:
        run = asyncio.create_task(scaffold.run(MajorityVote(n=2), "Q"))
        await until(lambda: worker.in_flight == 2)
        run.cancel()
        await asyncio.wait([run])
        marks = [(span.attributes["scaffolding.status"], span.status.is_ok) for span in ended()]
        assert marks == [("cancelled", True)] * 5
        with pytest.raises(BudgetExceeded):
            await scaffold.run(Sample(), "Q", budget=Budget(seconds=0.01))
    assert [span.attributes["error.type"] for span in ended()[5:]] == ["BudgetExceeded"] * 2
    assert caplog.records == []  # OpenTelemetry logs a context that is left wrongly


def test_without_a_provider_nothing_is_imported_or_observed():
    code = """
import sys
from scaffolding import Scaffold
from scaffolding.testing import ScriptedWorker

async def show(ctx, prompt):
    print(type(ctx._run).__name__, "opentelemetry" in sys.modules)
    return await ctx.generate(prompt)

with Scaffold(ScriptedWorker("4")) as scaffold:
    scaffold.run_sync(show, "Q")
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    scaffold.run_sync(show, "Q")
    trace.set_tracer_provider(TracerProvider())
    scaffold.run_sync(show, "Q")
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["Run False", "Run True", "_ObservedRun True"], done.stderr
