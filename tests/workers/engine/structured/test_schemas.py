"""Schemas that llguidance enforces only in part. Random weights write whatever the grammar lets them."""

import json
from decimal import Decimal
from pathlib import Path

import jsonschema
import pytest
from pydantic import UUID4, BaseModel, Field, NaiveDatetime

from scaffolding import ConfigError, Prompt, Sampling, Scaffold, WorkerError
from scaffolding.controllers import Sample
from scaffolding.tools.function import Tool

from tests.support import need_module

need_module("llguidance")

DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SHORT = {"type": "string", "maxLength": 3}
RECORD = {"type": "object", "additionalProperties": DIGIT, "minProperties": 1, "maxProperties": 1}
ORDINARY = [
    {"enum": [9007199254740995, 1]},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5},
    {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2, "uniqueItems": True},
    {"type": "array", "items": DIGIT, "maxItems": 2**31 - 1},
    DIGIT | {"not": {"const": 3}},
    {"oneOf": [DIGIT, DIGIT | {"minimum": 5}]},
    {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    {"type": "number", "minimum": 0, "maximum": 3.4e38},
    {"type": "integer", "minimum": 0, "maximum": 1, "multipleOf": 2**40},
    SHORT | {"format": "uri-reference", "minLength": 1.0},
    SHORT | {"$schema": "http://json-schema.org/schema#"},
    {"type": "string", "pattern": r"^(?!a(b|c))[a-c]{2}\b$"},
    RECORD | {"propertyNames": {"type": "string"}, "minProperties": 0, "maxProperties": 0},
    RECORD | {"propertyNames": {"enum": ["a.b", "c"]}},
    RECORD | {"propertyNames": {"pattern": "^[a-c]$"}},
    {"type": "object", "patternProperties": {"a": DIGIT, "b": DIGIT}, "maxProperties": 0},
]


async def finished(scaffold, prompt="Hi", **options):
    """The samples, of 16, that neither failed nor ran out of tokens."""

    async def many(ctx, prompt):
        candidates = await ctx.gather(Sample(), [prompt] * 16)
        return candidates[0].among(candidates)

    result = await scaffold.run(many, prompt, sampling=Sampling(max_tokens=120, **options), seed=0, kind="text")
    return [candidate for candidate in result.candidates if candidate.finish_reason != "length"]


async def test_ordinary_schemas_are_taken_and_every_finished_sample_is_valid(make_worker):
    async with Scaffold(make_worker()) as scaffold:
        for schema in ORDINARY:
            candidates = await finished(scaffold, json_schema=schema)
            assert candidates, schema
            for candidate in candidates:
                jsonschema.Draft202012Validator(schema).validate(json.loads(candidate.text))
        with pytest.raises(WorkerError, match="9007199254740996 is not one of"):
            await finished(scaffold, json_schema={"enum": [9007199254740995]})
        with pytest.raises(ConfigError, match="is malformed"):
            await finished(scaffold, json_schema={"pattern": "(a"})


class Price(BaseModel):
    value: Decimal


class Meeting(BaseModel):
    value: NaiveDatetime


class Flags(BaseModel):
    value: dict[int, bool] = Field(min_length=1, max_length=1)


async def test_pydantic_classes_get_samples_that_they_accept(make_worker):
    async with Scaffold(make_worker()) as scaffold:
        for model in Price, Meeting, Flags:
            candidates = await finished(scaffold, json_schema=model)
            assert len(candidates) >= 3, model
            for candidate in candidates:
                model.model_validate_json(candidate.text)


async def test_a_forced_call_takes_paths_bytes_and_uuids(make_worker):
    def store(key: UUID4, path: Path = Path(), data: bytes = b"") -> int:
        return key.version

    tool = Tool(store)
    async with Scaffold(make_worker()) as scaffold:
        turns = await finished(scaffold, Prompt("Hi", tools=tool.specs), tool_choice="store")
    assert {await tool.prepare("store", turn.tool_calls[0].arguments)() for turn in turns} == {"4"}
