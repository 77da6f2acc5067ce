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


def next_words(task):
    return STORY.removeprefix(task.prefix)


class NewTurn(ScriptedWorker):
    """Puts the prefix in a turn of its own, as a chat API does."""

    def __init__(self, reply, counts):
        super().__init__(lambda task: reply if task.prefix else STORY)
        self.counts = counts

    async def generate(self, task, emit):
        deltas = []
        last = await super().generate(task.model_copy(update={"stream": False}), deltas.append)
        return last.model_copy(update={"prompt_tokens": self.counts(task, last.prompt_tokens)})


COUNTS = {
    "with the template's tokens": lambda task, count: count + 5 * bool(task.prefix),
    "without the prefix": lambda task, count: 8,
    "not at all": lambda task, count: 0,
}


@pytest.mark.parametrize("counts", COUNTS)
@pytest.mark.parametrize("reply", [STORY, "Shall I go on with the story?"], ids=["restarts", "replies"])
async def test_a_new_turn_is_caught_however_the_prompt_is_counted(reply, counts):
    with pytest.raises(AssertionError, match="check of continuation"):
        await check_worker(NewTurn(reply, COUNTS[counts]))


async def test_a_new_turn_is_caught_by_its_text_where_the_counts_are_right():
    with pytest.raises(AssertionError, match=r"starts a new turn.*went on with 'Shall I"):
        await check_worker(NewTurn("Shall I go on with the story?", lambda task, count: count))


@pytest.mark.parametrize("opener", ["", "<think>"])
async def test_a_worker_that_goes_on_passes_inside_a_thought_too(opener):
    await check_worker(ScriptedWorker(next_words, thought_opener=opener))


async def test_a_users_stop_string_that_ends_a_thought_is_caught():
    class Blind(ScriptedWorker):
        async def generate(self, task, emit):
            sampling = task.sampling.model_copy(update={"stop_in_thought": task.sampling.stop})
            return await super().generate(task.model_copy(update={"sampling": sampling}), emit)

    with pytest.raises(AssertionError, match="must not match in a thought"):
        await check_worker(Blind(STORY, thought_opener="<think>"))
