"""Shorthand for runs on a scripted worker."""

import asyncio

from scaffolding import Scaffold
from scaffolding.testing import ScriptedWorker


async def run(controller, worker, *, reward=None, roles=None, prompt="Q?", seed=1, **options):
    async with Scaffold(worker, reward, roles=roles) as scaffold:
        return await scaffold.run(controller, prompt, seed=seed, **options)


def by_branch(*replies, **options):
    """The k-th branch of the outermost controller gets the k-th reply, and the later branches finish first."""

    async def script(task):
        for _ in range(5 * (len(replies) - task.path[0])):
            await asyncio.sleep(0)
        reply = replies[task.path[0]]
        return await reply() if callable(reply) else reply

    return ScriptedWorker(script, **options)


async def forever(*_):
    await asyncio.Event().wait()


def words(count):
    return "word " * count


def spans(result, kind):
    return [span for span in result.trace.spans if span.kind == kind]
