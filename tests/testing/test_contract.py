"""The contract must pass a good worker and catch each kind of bad one."""

import asyncio

import pytest

from scaffolding import Capabilities, Delta, Score, Worker
from scaffolding.testing import ScriptedWorker, check_worker

STORY = "Once a small boat left the harbour before dawn and did not come back for nine long years. " * 20


async def test_the_scripted_worker_passes():
    await check_worker(ScriptedWorker(STORY, delay=0.001))


def altered(change):
    class Altered(ScriptedWorker):
        async def _write(self, reply, task, emit):
            deltas = []
            last = await super()._write(reply, task, deltas.append)
            whole = {
                "text": "".join(delta.text for delta in [*deltas, last]),
                "completion_tokens": sum(delta.completion_tokens for delta in [*deltas, last]),
            }
            last = last.model_copy(update=whole)
            return last.model_copy(update=change(task, last))

    return Altered(STORY)


class Stubborn(ScriptedWorker):
    async def generate(self, task, emit):
        try:
            return await super().generate(task, emit)
        except asyncio.CancelledError:
            return Delta()


class Crowded(Worker):
    capabilities, active = Capabilities(score=True), 0

    async def score(self, task):
        self.active += 1
        await asyncio.sleep(0)
        value, self.active = self.active, self.active - 1
        return Score(value=value)


BREACHES = {
    "max_tokens": altered(lambda task, delta: {"finish_reason": "end"}),
    "streaming": altered(lambda task, delta: {"text": delta.text * (1 + task.stream)}),
    "stop_strings": altered(lambda task, delta: {"text": delta.text[:-1]} if task.sampling.stop else {}),
    "logprobs": altered(lambda task, delta: {"logprobs": None}),
    "continuation": altered(lambda task, delta: {"text": task.prefix + delta.text}),
    "cancellation": Stubborn(STORY, delay=0.001),
    "scores": Crowded(),
}


@pytest.mark.parametrize("check", BREACHES)
async def test_a_breach_is_caught_by_its_check(check):
    with pytest.raises(AssertionError, match=f"check of {check}"):
        await check_worker(BREACHES[check])
