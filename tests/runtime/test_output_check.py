"""A finished sample satisfies its schema, whatever the backend wrote."""

import asyncio
import copy
import json
import socket
import threading
from decimal import Decimal

import pytest
from pydantic import BaseModel, NaiveDatetime, field_validator

from scaffolding import Prompt, Sampling, Scaffold, ToolCall, ToolSpec, WorkerError
from scaffolding.controllers import MajorityVote, Sample
from scaffolding.testing import ScriptedWorker
from scaffolding.types import validation

from tests.tools.helpers import call, run

DRAFT7 = "http://json-schema.org/draft-07/schema#"


class Order(BaseModel):
    price: Decimal = Decimal(1)
    when: NaiveDatetime | None = None
    flags: dict[int, bool] = {}
    even: int = 0

    @field_validator("even")
    @classmethod
    def _is_even(cls, value):
        assert value % 2 == 0
        return value


# Each is a schema, a text that satisfies it, and one that does not.
CASES = [
    ({"enum": [9007199254740995]}, "9007199254740995", "9007199254740996"),
    ({"exclusiveMinimum": 0, "maximum": 0.5}, "0.5", "0"),
    ({"exclusiveMaximum": 1}, "0.9", "0.99999999999999999999"),
    ({"minimum": 0, "exclusiveMinimum": True}, "0.5", "0"),
    ({"multipleOf": 0.01}, "19.99", "19.995"),
    ({"type": "number"}, "1", "NaN"),
    ({}, "{}", "```json\n{}\n```"),
    ({"type": "string"}, '<think>Hm.</think> "</think>"', '<think>"a"</think>1'),
    ({"uniqueItems": True}, "[1, 2]", "[1, 1]"),
    ({"format": "date"}, '"2024-02-29"', '"2023-02-29"'),
    ({"format": "date-time"}, '"2024-02-29T10:00:00Z"', '"2023-02-29T10:00:00Z"'),
    ({"pattern": r"^(?!x)\p{L}+$"}, '"é"', '"xa"'),
    ({"patternProperties": {"^a": {"type": "null"}}, "additionalProperties": False}, '{"ab": null}', '{"b": null}'),
    ({"patternProperties": {"^a": {"type": "null"}}}, '{"b": 1}', '{"a": 1}'),
    ({"pattern": r"^[[:alpha:]]\u{1F642}$"}, '"a🙂"', '"1🙂"'),
    ({"items": [{"type": "null"}]}, "[null, 1]", "[1]"),
    ({"$schema": DRAFT7, "dependencies": {"a": ["b"]}}, '{"a": 1, "b": 1}', '{"a": 1}'),
    ({"properties": {"a": {"type": "object", "required": True}}}, '{"a": {}}', '{"a": 1}'),
    (Order, '{"price": "1.50"}', '{"price": "cheap"}'),
    (Order, '{"when": "2024-01-01T10:00:00"}', '{"when": "2024-01-01T10:00:00Z"}'),
    (Order, '{"flags": {"-1": true}}', '{"flags": {"a": true}}'),
    (Order, '{"even": 2}', '{"even": 3}'),
]


async def sample(text, schema, **options):
    return await run(Sample(), ScriptedWorker(text), sampling=Sampling(json_schema=schema, **options))


@pytest.mark.parametrize(("schema", "good", "bad"), CASES)
async def test_only_the_sample_that_breaks_its_schema_fails(schema, good, bad):
    worker, sampling = ScriptedWorker([bad, good, bad]), copy.deepcopy(Sampling(json_schema=schema))

    async def all_of_them(ctx, prompt):
        survivors = await ctx.gather(Sample(), [prompt] * 3, top_k=5)
        return survivors[0].among(survivors)

    result = await run(all_of_them, worker, sampling=sampling)
    assert [candidate.text for candidate in result.candidates] == [good]
    assert [str(error).partition(":")[0] for error in result.errors] == ["The sample does not satisfy json_schema"] * 2


async def test_a_turn_that_is_cut_short_is_checked_when_it_ends():
    assert (await sample("[1, 1]", {"uniqueItems": True}, stop=",")).candidate.finish_reason == "stop"

    async def two_steps(ctx, prompt):
        return await ctx.generate(await ctx.generate(prompt, stop=","))

    worker = ScriptedWorker(lambda task: " 1]" if task.prefix else "[1,")
    with pytest.raises(WorkerError, match=r"\[1, 1\] has non-unique"):
        await run(two_steps, worker, sampling=Sampling(json_schema={"uniqueItems": True}))


async def test_a_forced_call_is_checked_and_a_free_one_is_not():
    prompt, forced = Prompt("Order.", tools=[ToolSpec("order", "", Order)]), Sampling(tool_choice="required")
    for good in call("order", even=2), ToolCall(name="order", arguments=""):
        assert (await run(Sample(), ScriptedWorker([good]), prompt=prompt, sampling=forced)).candidate.tool_calls
    for bad, cause in (call("order", even=3), "Order rejects even"), (call("cancel"), "not one of the prompt's tools"):
        assert (await run(Sample(), ScriptedWorker([bad]), prompt=prompt)).candidate.tool_calls
        with pytest.raises(WorkerError, match=cause):
            await run(Sample(), ScriptedWorker([bad]), prompt=prompt, sampling=forced)


async def test_no_reference_is_fetched(tmp_path):
    (file := tmp_path / "any.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/any.json"
        for target in url, file.as_uri():
            with pytest.raises(WorkerError, match=r"cannot be checked.*any\.json"):
                await sample("1", {"$ref": target})
        assert (await sample("1", {"$schema": url})).text == "1"
        with pytest.raises(BlockingIOError):
            listener.accept()


SLOW, LONG = "^(a|aa)+$", "a" * 80 + "!"
DOUBLING = {str(at): {"allOf": [{"$ref": f"#/$defs/{at + 1}"}] * 2} for at in range(40)} | {"40": {}}


@pytest.mark.parametrize(
    ("schema", "value", "cause"),
    [
        ({"pattern": SLOW}, LONG, "takes more than"),
        ({"allOf": [{"$schema": DRAFT7, "pattern": SLOW}]}, LONG, "takes more than"),
        ({"additionalProperties": False, "patternProperties": {SLOW: {}}}, {LONG: 1}, "takes more than"),
        ({"unevaluatedProperties": False, "patternProperties": {SLOW: {}}}, {LONG: 1}, "cannot go with"),
        ({"$defs": DOUBLING, "$ref": "#/$defs/0"}, 1, "takes more than"),
        ({"pattern": "((a{999}){999}){999}"}, "a", "repeats to more than"),
        ({"pattern": "(" * 40 + "a" + ")+" * 40}, "a", "repeats to more than"),
        ({"pattern": "(?x)a{ 999999999}"}, "a", "JSON Schema lacks"),
    ],
)
async def test_a_costly_schema_fails_its_sample(schema, value, cause, monkeypatch):
    monkeypatch.setattr(validation, "MAX_SECONDS", 0.05)
    with pytest.raises(WorkerError, match=cause):
        await sample(json.dumps(value), schema)


async def test_a_slow_check_holds_up_no_other_run():
    entered, go = asyncio.Event(), threading.Event()
    loop = asyncio.get_running_loop()

    class Slow(BaseModel):
        def model_post_init(self, context):
            loop.call_soon_threadsafe(entered.set)
            assert go.wait(60)

    async with Scaffold(ScriptedWorker("{}")) as scaffold:
        slow = asyncio.create_task(scaffold.run(MajorityVote(n=64), "Q?", sampling=Sampling(json_schema=Slow)))
        await entered.wait()
        assert (await scaffold.run(Sample(), "Q?", sampling=Sampling(json_schema={}))).text == "{}"
        assert not slow.done()
        go.set()
        assert len((await slow).candidates) == 64
