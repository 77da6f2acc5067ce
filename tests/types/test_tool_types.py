"""Tools, calls and grammars in the values that cross to a worker."""

import json

import pytest
from pydantic import BaseModel

from scaffolding import (
    Capabilities,
    ConfigError,
    Delta,
    GenerateTask,
    Prompt,
    Sampling,
    Scaffold,
    ToolCall,
    ToolSpec,
)
from scaffolding.controllers import MajorityVote, Sample
from scaffolding.testing import ScriptedWorker
from scaffolding.types.sampling import merged


class Point(BaseModel):
    y: int
    größe: int
    x: int


TOOL = ToolSpec("plot", "Plots a point.", Point)
ASKED = Prompt("Plot it.", tools=[TOOL])
CALL = ToolCall(name="plot", arguments="{}")


def test_every_form_of_a_schema_is_one_value_that_keeps_its_order():
    schema = Point.model_json_schema()
    (sampling,) = {Sampling(json_schema=form) for form in (Point, schema, json.dumps(schema, indent=2))}
    task = GenerateTask(prompt=ASKED, sampling=merged(sampling, {"top_k": 3}))
    for value in task, Delta(tool_calls=[CALL], finish_reason="tool"):
        assert {type(value).model_validate_json(value.model_dump_json())} == {value}
    assert list(json.loads(task.sampling.json_schema)["properties"]) == ["y", "größe", "x"]
    assert merged(sampling, {"json_schema": None, "regex": "a"}) == Sampling(regex="a")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Sampling(json_schema="{"), "not JSON"),
        (lambda: Sampling(json_schema="[" * 100_000), "not JSON"),
        (lambda: Sampling(json_schema={"maximum": float("nan")}), "not JSON"),
        (lambda: Sampling(json_schema={"title": "\ud800"}), "not JSON"),
        (lambda: Sampling(json_schema=int), "pydantic model class"),
        (lambda: Sampling(json_schema={"title": "x" * 200_000}), "limit is 200,000"),
        (lambda: Sampling(json_schema=Point, regex="a"), "json_schema and regex"),
        (lambda: Sampling(regex="a", tool_choice="required"), "regex and tool_choice"),
        (lambda: Sampling(regex="a", ignore_eos=True), "ignore_eos"),
        (lambda: ToolSpec('a"b'), "name"),
        (lambda: Prompt("Hi", tools=[TOOL, TOOL]), "Two tools"),
        (lambda: Prompt(text="Hi", tools=[TOOL]), "Only a chat"),
    ],
)
def test_a_mistake_names_its_cause(make, cause):
    with pytest.raises(ConfigError, match=cause):
        make()


async def test_a_turn_with_calls_abstains_and_its_reply_keeps_the_tools():
    async with Scaffold(ScriptedWorker([["It is 3", CALL, CALL]])) as scaffold:
        first, again = [await scaffold.run(MajorityVote(n=2), ASKED, seed=1, instruction="Now.") for _ in range(2)]
    assert first.candidates == again.candidates
    assert len({call.id for turn in first.candidates for call in turn.tool_calls}) == 4
    turn = first.candidates[0]
    assert (turn.text, turn.answer, turn.finish_reason) == ("It is 3", None, "tool")
    reply = turn.reply("Done.", role="tool", tool_call_id=turn.tool_calls[0].id)
    assert reply.tools == (TOOL,) and reply.messages[1].tool_calls == turn.tool_calls


async def test_what_a_worker_or_a_prompt_lacks_is_refused():
    worker = ScriptedWorker("Hi")
    async with Scaffold(worker) as scaffold:
        for prompt, choice, cause in ("Hi", "required", "has no tools"), (ASKED, "draw", "tools are plot"):
            with pytest.raises(ConfigError, match=cause):
                await scaffold.run(Sample(), prompt, sampling=Sampling(tool_choice=choice))
        worker.capabilities = Capabilities(generate=True)
        with pytest.raises(ConfigError, match="cannot call tools"):
            await scaffold.run(Sample(), ASKED)
    assert not worker.tasks
