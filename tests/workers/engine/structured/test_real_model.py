"""Grammars and tool calls on SmolLM2's own weights."""

import asyncio
import json
import re

import jsonschema
import pytest

from scaffolding import Candidate, Prompt, Sampling, Scaffold, ToolSpec, WorkerError
from scaffolding.controllers import MajorityVote, Sample

from tests.support import need_module
from tests.support.smol import worker_fixture  # noqa: F401

need_module("llguidance")


def object_of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def assert_one_spacing(text):
    """Outside its strings, the JSON has one space after each comma and colon, and no other whitespace."""
    bare = re.sub(r'"(?:[^"\\]|\\.)*"', '""', text)
    assert bare == re.sub("([,:])", r"\1 ", "".join(bare.split()))


SHORT = {"type": "string", "maxLength": 12}
AGE = {"type": "integer", "minimum": 0, "maximum": 120}
SCHEMAS = {
    "a person": object_of(name=SHORT, home=object_of(city=SHORT, floor=AGE)),
    "a review's mood": object_of(mood={"enum": ["happy", "sad", None]}, sure={"type": "boolean"}),
    "a city": object_of(größe=AGE, 都市={"enum": ["東京", "Zürich", "Αθήνα", "🏙"]}),
    "two colours": {"type": "array", "items": {"type": "string", "pattern": "^[a-zà-ÿ]{3,6}$"}, "maxItems": 2},
}


@pytest.mark.slow
async def test_hot_samples_all_finish_and_are_valid_with_one_spacing(worker):
    async with Scaffold(worker) as scaffold:

        async def samples(topic, schema):
            sampling = Sampling(temperature=1.2, max_tokens=160, json_schema=schema)
            result = await scaffold.run(MajorityVote(n=16), f"Give {topic} in JSON.", sampling=sampling, seed=1)
            return result.candidates

        batches = await asyncio.gather(*(samples(*each) for each in SCHEMAS.items()))
    assert [candidate.finish_reason for batch in batches for candidate in batch] == ["end"] * 64
    for batch, schema in zip(batches, SCHEMAS.values(), strict=True):
        assert len({candidate.text for candidate in batch}) > (2 if "mood" in str(schema) else 5)  # it has only 6
        for candidate in batch:
            jsonschema.validate(json.loads(candidate.text), schema)
            assert_one_spacing(candidate.text)


async def test_each_of_three_turns_prefills_only_its_new_tokens(worker):
    schema, tokenizer = object_of(a=AGE, b=AGE), worker._model.hf_tokenizer
    prompt, seen = Prompt("What is 17 + 25?", tools=[ToolSpec("add", "Add two numbers.", schema)]), 0
    async with Scaffold(worker) as scaffold:
        for number, choice in enumerate(["add", "add", "none"]):
            sampling = Sampling(tool_choice=choice, temperature=1.2, max_tokens=8 if choice == "none" else 80)
            start = prompt
            if number == 0:  # a call begun in a layout that the template would not write, and a letter a token
                begun = '<tool_call>\n{"name": "add", "arguments": {"a":17'
                ids = [token for letter in begun for token in tokenizer.encode(letter)]
                start = Candidate(prompt=prompt, token_ids=ids, tokens=len(ids))
            before = worker.engine.scheduler.stats.prefilled_tokens
            result = await scaffold.run(Sample(), start, sampling=sampling, seed=number)
            turn, usage = result.candidates[0], result.usage
            if number:
                new = tokenizer.encode(
                    f"<|im_end|>\n<|im_start|>user\n<tool_response>\n{41 + number}\n</tool_response><|im_end|>\n"
                    "<|im_start|>assistant\n"
                )
                assert (usage.cached_tokens, usage.prompt_tokens) == (seen, seen + len(new))
                assert worker.engine.scheduler.stats.prefilled_tokens - before == len(new) - 1  # a decode feeds one
            if choice == "none":
                assert turn.text and not turn.tool_calls
            else:
                (call,) = turn.tool_calls
                jsonschema.validate(json.loads(call.arguments), schema)
                if number:
                    assert_one_spacing(call.arguments)
                assert (call.name, turn.text, turn.answer, turn.finish_reason) == ("add", "", None, "tool")
                seen = usage.prompt_tokens + usage.completion_tokens - 1  # the end token was never fed
                prompt = turn.reply(str(42 + number), role="tool", tool_call_id=call.id)


async def test_a_model_thinks_freely_in_a_prefilled_thought_and_then_follows_the_grammar(worker):
    """SmolLM2 never learned to close a thought, so it gets out of this one only by trying to end its turn."""
    schema = object_of(sum=AGE)
    tools = [ToolSpec("report", "Report the sum.", schema)]
    async with Scaffold(worker) as scaffold:
        for options in {"json_schema": schema}, {"regex": r"\d{1,3}"}, {"tool_choice": "report"}:
            prompt = Prompt("What is 17 + 25?", tools=tools if "tool_choice" in options else ())
            start = Candidate(prompt=prompt).append("<think>The sum of 17 and 25 is")
            sampling = Sampling(temperature=0, max_tokens=120)
            free = (await scaffold.run(Sample(), start, sampling=sampling)).candidates[0]
            result = await scaffold.run(Sample(), start, sampling=Sampling(temperature=0, max_tokens=120, **options))
            (turn,) = result.candidates
            assert not result.errors and turn.thought_closed and turn.thought == free.thought
            if "regex" in options:
                assert re.fullmatch(options["regex"], turn.final_text)
            else:
                jsonschema.validate(
                    json.loads(turn.tool_calls[0].arguments if prompt.tools else turn.final_text), schema
                )


async def test_a_task_that_reaches_a_lexer_s_limit_fails_alone(worker, monkeypatch):
    monkeypatch.setattr(worker.engine.drafter, "mode", "on")
    sampling = Sampling(regex=r"It is( [A-Z][a-z]+\.|: (.{1,80}\n?){1,20})", temperature=0, max_tokens=12)
    reasons = "Q: Why?\nIt is: because it is.\n" * 3  # A draft from these would take the costly branch.
    capitals = "Q: Capital of Spain?\nIt is Madrid.\nQ: Capital of Italy?\nIt is Rome.\nQ: Capital of France?\n"
    async with Scaffold(worker) as scaffold:
        for _ in range(2):
            result = await scaffold.run(Sample(), Prompt(text=reasons + capitals), sampling=sampling, kind="text")
            assert result.text == "It is Paris."
            with pytest.raises(WorkerError, match=r"failed on the way.*lexer"):
                await scaffold.run(Sample(), Prompt(text=reasons + "Q: Why?\n"), sampling=sampling, kind="text")
