"""Constrained decoding. Random weights know no JSON, so whatever is valid here is the grammar's doing."""

import asyncio
import json
import re
import sys
import threading

import jsonschema
import pytest
import torch
from pydantic import BaseModel

from scaffolding import ConfigError, Prompt, PromptError, Sampling, Scaffold, WorkerError
from scaffolding.controllers import BeamSearch, MajorityVote, Sample
from scaffolding.workers.engine.structured import matcher
from scaffolding.workers.engine.structured.matcher import GrammarCompiler

from tests.support import need_module
from tests.support.models import admit_greedily, assert_matches, overlap, random_ids, reference_logits, small_tokenizer

need_module("llguidance")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")

IDS = random_ids(6, 1)
PROMPT = Prompt(token_ids=IDS)
SCHEMA = {
    "type": "object",
    "properties": {
        "städt": {"enum": ["Zürich", "東京", "🙂"]},
        "inner": {
            "type": "object",
            "properties": {
                "n": {"type": "integer", "minimum": -5, "maximum": 99},
                "s": {"type": "string", "maxLength": 3},
            },
            "required": ["n", "s"],
        },
    },
    "required": ["städt", "inner"],
}


async def run(worker, controller, seed=0, **sampling):
    async with Scaffold(worker, reward=lambda candidate: -len(candidate.text)) as scaffold:
        result = await scaffold.run(controller, PROMPT, sampling=Sampling(**sampling), seed=seed, kind="text")
    assert not result.errors
    return result


def each_of(*options):
    async def together(ctx, prompt):
        candidates = await asyncio.gather(*(ctx.generate(prompt, **each) for each in options))
        return candidates[0].among(candidates)

    return together


def assert_valid(candidates, schema=SCHEMA):
    assert {candidate.finish_reason for candidate in candidates} == {"end"}
    for candidate in candidates:
        jsonschema.validate(json.loads(candidate.text), schema)


async def test_guided_and_free_tasks_share_a_batch(runner, make_worker, small):
    free, guided = {"temperature": 0, "ignore_eos": True}, {"regex": "[a-f]é"}
    options = free, guided | {"temperature": 0}, free, guided | {"top_k": 50, "top_p": 0.5, "presence_penalty": 1}
    async with make_worker() as worker:
        engine, held = worker._engine, []

        def submit_together(request):  # or a GPU would finish the free ones while the grammar compiles
            held.append(request)
            if len(held) == len(options):
                engine._arrivals.extend(held)

        engine.submit = submit_together
        result = await run(worker, each_of(*options), max_tokens=4, logprobs=True)
        assert engine.scheduler.stats.steps <= 6
    for candidate, asked in zip(result.candidates, options, strict=True):
        assert_matches(small[1], IDS, candidate, greedy=asked is free)  # log-probabilities know nothing of the mask
        assert asked is free or (re.fullmatch("[a-f]é", candidate.text) and candidate.finish_reason == "end")
    letters = small_tokenizer().convert_tokens_to_ids(list("abcdef"))
    assert result.candidates[1].token_ids[0] == letters[reference_logits(small[1], IDS, [0])[0, letters].argmax()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
async def test_a_mask_forbids_exactly_its_zero_bits(runner, dtype, make_worker):
    generator = torch.Generator().manual_seed(0)
    logits, bits = (
        torch.randn(4, 8200, generator=generator).to(dtype),
        torch.randint(256, (2, 1028), generator=generator),
    )
    expected = logits.clone()
    for row, allowed in zip((1, 3), bits.tolist(), strict=True):
        expected[row, [token for token in range(8200) if not allowed[token // 8] >> token % 8 & 1]] = -torch.inf
    async with make_worker() as worker:
        device = worker._engine.runner.device
        logits = logits.to(device)
        worker._engine.runner.apply_token_bitmask(logits, torch.tensor([1, 3], device=device), bits.to(torch.uint8))
    assert torch.equal(logits.cpu(), expected)


@pytest.mark.parametrize(
    "options",
    [{}, {"top_k": 3}, {"top_k": 200, "top_p": 0.7}, {"min_p": 0.2}, {"repetition_penalty": 3, "frequency_penalty": 9}],
    ids=str,
)
@pytest.mark.parametrize("runner", ["portable", "compiled"], indirect=True)
async def test_no_sampling_option_escapes_the_grammar(runner, options, make_worker):
    result = await run(make_worker(), MajorityVote(n=8), json_schema=SCHEMA, temperature=1.5, **options)
    assert_valid(result.candidates)
    assert len({candidate.text for candidate in result.candidates}) > 1


async def test_overlap_and_preemption_change_no_sample(make_worker, monkeypatch):
    mixed = each_of(*[{"json_schema": SCHEMA}, {"max_tokens": 30, "ignore_eos": True}] * 5)
    expected = (await run(make_worker(), mixed)).candidates
    assert_valid(expected[::2])
    admit_greedily(monkeypatch)
    for overlapped, cache_tokens in (True, 4096), (False, 300), (True, 300):
        async with make_worker(cache_tokens=cache_tokens) as worker:
            if overlapped:
                overlap(worker)
            assert (await run(worker, mixed)).candidates == expected
            assert bool(worker._engine.scheduler.stats.preemptions) == (cache_tokens == 300)
            worker._engine.scheduler.audit()


@pytest.mark.parametrize("steps", [{"step": None, "step_tokens": 5}, {"step": ":"}], ids=str)
async def test_the_grammar_holds_across_a_searchs_steps(steps, make_worker):
    assert_valid((await run(make_worker(), BeamSearch(n=4, **steps), json_schema=SCHEMA)).candidates)


async def test_a_turn_goes_on_after_a_stop_string_and_an_append(make_worker):
    async def fill_in(ctx, prompt):
        head = await ctx.generate(prompt, stop=":")
        assert head.finish_reason == "stop" and head.text.endswith(":")
        with pytest.raises(PromptError, match=r"does not fit json_schema: '.*rn\"' cannot follow '.*: \""):
            await ctx.generate(head.append(' "Bern"'))
        ended = await ctx.generate(head.append(' "東'))
        assert (await ctx.generate(ended)).text == ended.text
        return ended

    async with Scaffold(make_worker()) as scaffold:
        result = await scaffold.run(fill_in, PROMPT, sampling=Sampling(json_schema=SCHEMA))
    assert_valid(result.candidates)
    assert json.loads(result.text)["städt"] == "東京"


async def test_a_long_prefix_is_read_to_its_end(make_worker):
    async def go_on(ctx, prompt):
        start = await ctx.generate(prompt, max_tokens=1)
        return await ctx.generate(start.append("7" * 298))

    assert re.fullmatch(r"\d7{298}\dx", (await run(make_worker(), go_on, regex=r"\d{300}x")).text)


class Leaf(BaseModel):
    flag: bool


class Tree(BaseModel):
    left: Leaf | None
    right: tuple[Leaf, Leaf]


A, B = ({"type": "object", "properties": {key: {"type": "null"}}, "required": [key]} for key in "ab")


async def test_objects_keep_to_their_keys_and_whitespace_is_bounded(make_worker):
    async def refused(ctx, prompt):
        start = await ctx.generate(prompt, stop="{")
        for text in " " * 2, "\n\n", "\n" + " " * 25:
            with pytest.raises(PromptError):
                await ctx.generate(start.append(text))
        return await ctx.generate(start.append("\n" + " " * 24))

    async with make_worker() as worker:
        for candidate in (await run(worker, MajorityVote(n=8), json_schema=Tree)).candidates:
            assert json.loads(candidate.text) == Tree.model_validate_json(candidate.text).model_dump(mode="json")
        loose = A | {"x-guidance": {"whitespace_pattern": r"\s+"}}
        async with Scaffold(worker) as scaffold:
            assert_valid((await scaffold.run(refused, PROMPT, sampling=Sampling(json_schema=loose))).candidates, A)
        for schema in {"allOf": [A, B]}, A | {"anyOf": [B]}, A | {"required": ["a", "b"]}:  # closed, none would fit
            assert (await run(worker, Sample(), json_schema=schema, stop='"b"')).text.endswith('"b"')


CHAIN = {"$defs": {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(5000)}, "$ref": "#/$defs/0"}
REFUSALS = {
    "uniqueItems": {"json_schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}},
    "Unknown format": {"json_schema": {"type": "string", "format": "shoe"}},
    "minimum": {"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}},
    "no text fits": {"json_schema": {"$ref": "#"}},
    "other.json": {"json_schema": {"$ref": "other.json"}},
    "the limit is 1,000": {"json_schema": CHAIN},
    "maxItems is 1,000,000": {"json_schema": {"maxItems": 10**6}},
    "properties is 501": {"json_schema": {"properties": {str(at): {} for at in range(501)}}},
    "pattern's length": {"json_schema": {"pattern": "a?" * 2501}},
    "regex's length": {"regex": "a?" * 2501},
    "look-around": {"regex": "(?=a)b"},
    "unclosed group": {"regex": "(a"},
}


async def test_what_cannot_be_enforced_is_refused_before_any_generation(make_worker):
    async with make_worker() as worker:
        for cause, options in REFUSALS.items():
            with pytest.raises(ConfigError, match=f"cannot enforce this {next(iter(options))}.*{cause}") as caught:
                await run(worker, MajorityVote(n=3), **options)
            assert len(str(caught.value)) < 400 and "start:" not in str(caught.value)
        assert worker._engine.scheduler.stats.steps == 0


async def test_a_grammar_that_fails_on_the_way_ends_only_its_task(make_worker):
    async def both(ctx, prompt):
        endless = {
            "type": "array",
            "items": {"$ref": "#/$defs/x"},
            "minItems": 1,
            "$defs": {"x": {"$ref": "#/$defs/x"}},
        }
        failed, sound = await asyncio.gather(
            ctx.generate(prompt, json_schema=endless), ctx.generate(prompt, json_schema=SCHEMA), return_exceptions=True
        )
        assert isinstance(failed, WorkerError) and "json_schema failed on the way" in str(failed)
        return sound

    async with Scaffold(make_worker()) as scaffold:
        assert_valid((await scaffold.run(both, PROMPT, seed=0)).candidates)


async def test_compiling_is_cached_bounded_and_holds_nobody_up(make_worker, monkeypatch):
    compiled, original, go = [], GrammarCompiler._compile, threading.Event()

    def held_up(self, rules):
        compiled.append(rules.regex)
        assert go.wait(60)
        return original(self, rules)

    monkeypatch.setattr(GrammarCompiler, "_compile", held_up)
    monkeypatch.setattr(matcher, "KEPT", 2)
    async with make_worker() as worker:
        waiting = asyncio.create_task(run(worker, MajorityVote(n=4), regex="a"))
        assert (await run(worker, Sample(), max_tokens=5, ignore_eos=True)).usage.completion_tokens == 5
        assert not waiting.done()
        go.set()
        assert (await waiting).text == "a"
        for regex in "abca":
            assert (await run(worker, Sample(), regex=regex)).text == regex
    assert compiled == list("abca")


async def test_without_the_extra_only_grammars_are_refused(make_worker, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    async with make_worker() as worker:
        assert (await run(worker, Sample(), max_tokens=2, ignore_eos=True)).usage.completion_tokens == 2
        with pytest.raises(ConfigError, match=r"needs llguidance.*\[structured\]"):
            await run(worker, Sample(), regex="a")
