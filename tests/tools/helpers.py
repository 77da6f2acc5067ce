"""Calls and runs, in few words."""

import json

from scaffolding import Scaffold, ToolCall
from scaffolding.controllers import Agent
from scaffolding.testing import ScriptedWorker


def call(name, /, **arguments):
    return ToolCall(name=name, arguments=json.dumps(arguments))


def results(prompt):
    return [message.content for message in prompt.messages if message.role == "tool"]


def asking(*calls):
    """A model that makes these calls in one turn, and then repeats the last result."""
    return ScriptedWorker(lambda task: f"It is {told[-1]}" if (told := results(task.prompt)) else calls)


async def run(controller, worker, *, reward=None, prompt="Q?", **options):
    async with Scaffold(worker, reward) as scaffold:
        return await scaffold.run(controller, prompt, **options)


async def replies(tools, *calls):
    """What the model reads after making `calls`."""
    return results((await run(Agent(tools=tools), asking(*calls))).candidate.prompt)


def tool_spans(result):
    return [span for span in result.trace.spans if span.kind == "tool"]


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b
