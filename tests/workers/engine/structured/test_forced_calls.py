"""Forced calls in each format. Random weights know none of them, so whatever is valid is the grammar's doing."""

import asyncio
import json
import re

import jsonschema
import pytest
from pydantic import BaseModel, Field

from scaffolding import ConfigError, GenerateTask, Prompt, Sampling, Scaffold, ToolSpec
from scaffolding.controllers import MajorityVote, Sample
from scaffolding.types.candidate import Candidate

from tests.support import need_module
from tests.support.models import save_random, small_config
from tests.support.reciter import byte_tokenizer, save_reciter
from tests.support.templates import real_template
from tests.workers.common.tool_calls.helpers import (
    ADD,
    ASKED,
    NOW,
    TEMPLATES,
    calls_of,
    slow,
    tagged,
    tokenizer_with,
)

need_module("llguidance")


@pytest.mark.parametrize(
    ("template", "markers"),
    [("hermes", "added"), slow("plain", "text"), slow("hermes", "special"), slow("llama", "special")],
)
async def test_tool_choice_constrains_a_model_with_random_weights(template, markers, make_worker, tmp_path):
    save_random(tmp_path, small_config(max_position_embeddings=2048))
    tokenizer_with(template, markers).save_pretrained(tmp_path)
    worker = make_worker(tmp_path)
    async with Scaffold(worker) as scaffold:

        async def sample(prompt=ASKED, **options):
            result = await scaffold.run(MajorityVote(n=4), prompt, sampling=Sampling(**options), seed=1)
            assert not result.errors
            return result.candidates

        named, required = await asyncio.gather(sample(tool_choice="add"), sample(tool_choice="required"))
        assert all([call.name for call in turn.tool_calls] == ["add"] for turn in named)
        for turn in *named, *required:
            assert (turn.final_text, turn.finish_reason) == ("", "tool")
            for call in turn.tool_calls:
                arguments = json.loads(call.arguments)
                assert arguments == {} if call.name == "now" else arguments["a"] in range(100)
        # Only the ids are compared, since a batch's rounding may change one of a long thought's random tokens.
        again = await sample(tool_choice="add")
        assert [turn.tool_calls[0].id for turn in again] == [turn.tool_calls[0].id for turn in named]

        begun = '{"name": "add", "parameters"' if template == "llama" else "<tool_call>"
        almost = Candidate(prompt=ASKED).append(begun[:-1])
        last = tokenizer_with(template).convert_tokens_to_ids(begun[-1])
        decoder = worker._engine.runner.model
        head = decoder.head
        decoder.head = lambda hidden: head(hidden).index_fill_(1, hidden.new_tensor([last]).long(), 1e4)
        for choice in "auto", "none":  # The model now strongly prefers the token that opens a call.
            turns = await sample(almost, max_tokens=1, tool_choice=choice)
            assert {turn.token_ids[-1] == last for turn in turns} == {choice == "auto"}

        odd = ToolSpec("odd", "", {"properties": {"a": {"$ref": "other.json"}}})
        with pytest.raises(ConfigError, match=r"tool 'odd'.*other.json"):
            await scaffold.run(Sample(), Prompt("Hi", tools=[ADD, odd]), sampling=Sampling(tool_choice="required"))


class Node(BaseModel):
    size: int = Field(ge=0, le=9)
    child: "Node | None" = None


SMALL = {"type": "integer", "minimum": -5, "maximum": 99}
MEMBERS = {
    "code": {"type": "string", "pattern": "^0[0-9]{2}$"},
    "note": {"type": "string", "maxLength": 3},
    "day": {"type": "string", "format": "date"},
    "unit": {"enum": ["°C", "1", "None", 2, None]},
    "flag": {"type": "boolean"},
    "count": SMALL,
    "maybe": {"anyOf": [{"type": "string", "minLength": 2, "maxLength": 2}, {"type": "null"}]},
    "pair": {"type": "array", "prefixItems": [SMALL, {"const": "x"}], "items": False, "minItems": 2},
    "few": {"type": "array", "items": {"enum": [[1, 2], {"c": "3"}]}, "minItems": 1, "maxItems": 3},
    "tree": {"$ref": "#/$defs/Node"},
    "record": {"type": "object", "propertyNames": {"enum": ["k"]}, "additionalProperties": SMALL},
    "optional": {"const": "007"},
}
EVERY_TYPE = ToolSpec(
    "every_type",
    "Takes each type.",
    {
        "type": "object",
        "properties": MEMBERS,
        "required": list(MEMBERS)[:-2],
        "$defs": Node.model_json_schema()["$defs"],
    },
)
XML_TAGS = "<tool_call>", "</tool_call>", "<think>", "</think>"
GLM_TAGS = *XML_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
FAMILIES = [
    ("qwen3_coder", {"added": XML_TAGS}),
    ("glm4_7", {"added": GLM_TAGS}),
    ("gemma4", {}),
    ("gptoss", {"special": ["<|constrain|>"], "eos": "<|call|>"}),
    ("mistral_nemo", {}),
    ("mistral_medium_3_5", {}),
    slow("glm4moe", {"special": GLM_TAGS}),
    slow("glm4_7", {}),
    slow("mistral_7b_v0_3", {}),
    slow("qwen3_5_think", {"added": XML_TAGS}),
    slow("nemotron_3_nano", {"special": XML_TAGS}),
]


@pytest.mark.parametrize(("name", "tokens"), FAMILIES)
async def test_random_weights_make_valid_calls_in_each_format(name, tokens, make_worker, tmp_path):
    tokenizer = byte_tokenizer(real_template(name), **tokens)
    save_random(tmp_path, small_config(max_position_embeddings=8192, eos_token_id=tokenizer.eos_token_id))
    tokenizer.save_pretrained(tmp_path)
    prompt = Prompt("Go.", tools=[EVERY_TYPE, ADD, NOW])
    async with Scaffold(make_worker(tmp_path, cache_tokens=32_768)) as scaffold:
        for choice, offered in ("every_type", prompt), ("required", ASKED):
            sampling = Sampling(tool_choice=choice, temperature=1.5)
            result = await scaffold.run(MajorityVote(n=6), offered, sampling=sampling, seed=0)
            assert not result.errors and [turn.finish_reason for turn in result.candidates] == ["tool"] * 6
            parameters = {tool.name: json.loads(tool.parameters) for tool in offered.tools}
            for turn in result.candidates:
                assert turn.final_text == "" and (choice == "required" or len(turn.tool_calls) == 1)
                for call in turn.tool_calls:
                    jsonschema.validate(json.loads(call.arguments), parameters[call.name])
        odd = Prompt("Hi", tools=[ADD, ToolSpec("odd", "", {"properties": {"a": {"$ref": "other.json"}}})])
        with pytest.raises(ConfigError, match=r"tool 'odd'.*other.json"):
            await scaffold.run(Sample(), odd, sampling=Sampling(tool_choice="required"))


WRITE = ToolSpec("write", "Writes.", {"properties": {"id": {"type": "string"}, "more": {}, "text": {"type": "string"}}})
WRITTEN = {"id": "007", "more": {"k": [1.5, None]}, "text": "  a < b\n\n"}
AS_JSON = json.dumps(WRITTEN)
ANALYSIS = "<|channel|>analysis<|message|>I will write.<|end|>"
RECITED = {
    "qwen3_5_think": (
        "I will write.\n</think>\n\n",
        '<tool_call>\n<function=write>\n<parameter=id>\n007\n</parameter>\n<parameter=more>\n{"k": [1.5, null]}\n'
        "</parameter>\n<parameter=text>\n  a < b\n\n\n</parameter>\n</function>\n</tool_call>",
        {"added": XML_TAGS},
    ),
    "glm4moe": (
        "\n<think>I will write.</think>\n",
        "<tool_call>write\n<arg_key>id</arg_key>\n<arg_value>007</arg_value>\n<arg_key>more</arg_key>\n<arg_value>"
        '{"k": [1.5, null]}</arg_value>\n<arg_key>text</arg_key>\n<arg_value>  a < b\n\n</arg_value>\n</tool_call>',
        {"added": GLM_TAGS},
    ),
    "gptoss": (
        ANALYSIS,
        f"<|start|>assistant<|channel|>commentary to=functions.write <|constrain|>json<|message|>{AS_JSON}",
        {"eos": "<|call|>"},
    ),
    "gemma4": (
        "<|channel>thought\nI will write.\n<channel|>",
        '<|tool_call>call:write{id:<|"|>007<|"|>,more:{k:[1.5,null]},text:<|"|>  a < b\n\n<|"|>}<tool_call|>',
        {"eos": "<|tool_response>"},
    ),
    "mistral_medium_3_5": ("[THINK]I will write.[/THINK]", f"[TOOL_CALLS]write[ARGS]{AS_JSON}", {}),
}


@pytest.mark.parametrize("name", RECITED)
async def test_a_model_thinks_and_then_calls_whether_or_not_it_is_forced(name, make_worker, tmp_path):
    thought, call, tokens = RECITED[name]
    save_reciter(tmp_path, thought + call, template=real_template(name), **tokens)
    prompt = Prompt("Go.", tools=[NOW, WRITE])
    async with Scaffold(make_worker(tmp_path)) as scaffold:
        for options in {}, {"tool_choice": "write"}, {"tool_choice": "required"}, {"json_schema": {"type": "null"}}:
            result = await scaffold.run(Sample(), prompt, sampling=Sampling(thinking=True, **options))
            (turn,) = result.candidates
            assert (turn.text, turn.thought, turn.finish_reason) == (thought, "I will write.", "tool")
            assert [(each.name, json.loads(each.arguments)) for each in turn.tool_calls] == [("write", WRITTEN)]
        sampling = Sampling(thinking=True, tool_choice="none", max_tokens=len(thought) + 40)
        (turn,) = (await scaffold.run(Sample(), prompt, sampling=sampling, seed=0)).candidates
        assert turn.thought == "I will write." and not turn.tool_calls
        assert not re.search("tool_call>|TOOL_CALLS|to=functions", turn.text)


async def test_without_parallel_calls_a_forced_turn_ends_after_the_first(make_worker, tmp_path):
    first, second = (tagged(f'{{"name": "add", "arguments": {{"a": {a}}}}}') for a in (1, 2))
    save_reciter(tmp_path, f"{first}\n{second}", template=TEMPLATES["hermes"])
    async with make_worker(tmp_path) as worker:
        for parallel, limit, reason in (False, 20, "tool"), (False, 0, "tool"), (True, 20, "length"):
            sampling = Sampling(tool_choice="required", parallel_tool_calls=parallel, max_tokens=len(first) + limit)
            deltas = []
            last = await worker.generate(GenerateTask(prompt=ASKED, sampling=sampling), deltas.append)
            assert (last.finish_reason, calls_of(last)) == (reason, [("add", '{"a": 1}')])
            assert parallel or sum(delta.completion_tokens for delta in (*deltas, last)) <= len(first) + 1
