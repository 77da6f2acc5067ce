"""Drafts change no sample. A second round of the same tasks drafts from the first, so that most drafts are right."""

import asyncio
import random
import re
from contextlib import suppress
from unittest.mock import patch

import pytest
import torch

from scaffolding import ConfigError, GenerateTask, Prompt, Sampling
from scaffolding.controllers import Sample
from scaffolding.workers import TorchWorker
from scaffolding.workers.engine.speculation.ngram_index import NgramIndex

from tests.support import need_module
from tests.support.models import admit_greedily, assert_idle, on_each_runner, random_ids, save_random, small_config
from tests.workers.engine.structured.test_thinking import MODELS, SCHEMA, reciting, sample  # noqa: F401

TRUNK = random_ids(40, 1)
OPTIONS = [
    {},
    {"temperature": 0},
    {"top_k": 5, "top_p": 0.9},
    {"presence_penalty": 0.5, "frequency_penalty": 0.3, "repetition_penalty": 1.3},
    {"logprobs": True, "top_logprobs": 2, "confidence": True},
    {"stop": ("e ", "a", "\x07")},
]


def task(prompt, seed, **options):
    sampling = Sampling(**{"temperature": 0.7, "max_tokens": 20} | options)
    return GenerateTask(prompt=Prompt(token_ids=prompt), sampling=sampling, seed=seed, stream=seed % 2 == 0)


async def generate(worker, task, deltas=None):
    deltas = [] if deltas is None else deltas
    deltas.append(await worker.generate(task, deltas.append))
    return deltas


def joined(deltas, field):
    return [each for delta in deltas for each in getattr(delta, field) or ()]


def speculated(outputs):
    return sum(delta.speculated_tokens for deltas in outputs for delta in deltas)


def assert_same(ours, expected):
    assert ours[-1].finish_reason == expected[-1].finish_reason
    for field in ("token_ids", "text"):
        assert joined(ours, field) == joined(expected, field)
    for field in ("logprobs", "confidences"):
        assert joined(ours, field) == pytest.approx(joined(expected, field), abs=1e-3)


async def unspeculated(worker, tasks):
    """Run `tasks` without drafts, and leave their texts to be drafted from."""
    with patch.object(worker.engine.drafter, "draft", lambda *_: None):
        outputs = await asyncio.gather(*(generate(worker, each) for each in tasks))
    assert speculated(outputs) == 0
    return outputs


@on_each_runner("family", ["llama", "mistral"], interpreted=["llama"])
async def test_every_option_gives_the_same_sample(family, runner, overlap, make_worker, tmp_path):
    save_random(tmp_path, small_config(family, **{"sliding_window": 44} if family == "mistral" else {}))
    options, length = (OPTIONS[::3], 6) if runner == "triton" and not torch.cuda.is_available() else (OPTIONS, 20)
    tasks = [task([*TRUNK, 2 + seed], seed, max_tokens=length, **each) for seed, each in enumerate(options)]
    async with make_worker(tmp_path, max_batch=48, speculation="on") as worker:
        expected = await unspeculated(worker, tasks)
        outputs = await asyncio.gather(*(generate(worker, each) for each in tasks))
        for ours, theirs in zip(outputs, expected, strict=True):
            assert_same(ours, theirs)
        assert all(speculated([deltas]) >= length // 4 for deltas in outputs if deltas[-1].finish_reason == "length")
        assert_idle(worker)


@pytest.mark.parametrize("seed", range(2))
async def test_fuzz_with_rejected_drafts_cancellation_and_preemption(seed, overlap, make_worker, monkeypatch):
    need_module("llguidance")
    admit_greedily(monkeypatch)
    rng = random.Random(seed)
    predict = NgramIndex.predict

    def predict_badly(index, families, contexts):
        tokens, chances = predict(index, families, contexts)
        return tokens ^ [rng.random() < 0.25 for _ in tokens], chances

    monkeypatch.setattr(NgramIndex, "predict", predict_badly)
    prompts, options = [TRUNK, [*TRUNK, 5, 6], [7]], [*OPTIONS, {"regex": "[a-e]{12}"}]
    tasks = [
        task(rng.choice(prompts), number, **rng.choice(options) | {"temperature": rng.choice([0.2, 0.5])})
        for number in range(12)
    ]
    async with make_worker(cache_tokens=110, max_batch=12, speculation="on") as worker:
        expected = await unspeculated(worker, tasks)
        engine, drafts, loop = worker.engine, [], asyncio.get_running_loop()
        launch, preemptions = engine.runner.launch, engine.scheduler.stats.preemptions
        outputs = [[] for _ in range(2 * len(tasks))]
        calls = [asyncio.create_task(generate(worker, tasks[at % 12], each)) for at, each in enumerate(outputs)]

        def launch_and_meddle(step, commit_previous):
            engine.scheduler.audit()
            engine.drafter.mode = "on" if rng.random() < 0.75 else "off"
            drafts.append(len(step.drafts.tokens) - len(step.drafts.sizes) if step.drafts else 0)
            if rng.random() < 0.2:
                loop.call_soon_threadsafe(rng.choice(calls).cancel)
            return launch(step, commit_previous)

        engine.runner.launch = launch_and_meddle
        for at, call in enumerate(calls):
            with suppress(asyncio.CancelledError):
                assert_same(await call, expected[at % 12])
            tokens = joined(outputs[at], "token_ids")
            assert tokens == joined(expected[at % 12], "token_ids")[: len(tokens)]
        assert 0 < speculated(outputs) < sum(drafts)
        assert engine.scheduler.stats.preemptions > preemptions
        assert_idle(worker)


async def test_a_grammar_that_begins_after_a_drafted_tag_holds(reciting, overlap):  # noqa: F811
    need_module("llguidance")
    template, text, tokens = MODELS["plain tags"]
    async with reciting(template, text, tokens) as scaffold:
        for _ in range(3):  # `auto` starts to draft once the text has come before
            assert (await sample(scaffold, json_schema=SCHEMA)).text == text
        result = await scaffold.run(Sample(), "Why?", sampling=Sampling(regex="[a-c]{3}"), kind="text")
    assert result.usage.speculated_tokens > 5
    assert re.fullmatch("[a-c]{3}", result.candidate.final_text)


async def test_only_samples_of_the_same_prompt_are_drafted_from(make_worker):
    first = task(TRUNK, 1, temperature=2, ignore_eos=True)
    async with make_worker(speculation="on") as worker:
        tokens = joined(await generate(worker, first), "token_ids")
        # The same text at the same positions, but with two tokens of the answer in the prompt.
        other = await generate(worker, task([*TRUNK, *tokens[:2]], 1, temperature=2, ignore_eos=True, max_tokens=18))
        assert (joined(other, "token_ids"), speculated([other])) == (tokens[2:], 0)
        assert speculated([await generate(worker, first)]) > 10


def test_an_unknown_mode_is_refused():
    with pytest.raises(ConfigError, match="speculation must be 'auto', 'off' or 'on', got True"):
        TorchWorker("any", speculation=True)
