"""Batched greedy tokens against transformers' `generate` on each prompt alone."""

import pytest
import torch
import transformers as hf

from scaffolding.workers import TransformersWorker
from scaffolding.workers.hf_generate import batching_checks

from tests.support.models import VOCAB, random_ids, save_random, small_config
from tests.workers.hf_generate.helpers import (
    FAMILIES,
    answer,
    assert_matches_generate,
    parameters_by_config,
    save_family,
    support_of,
    sweep,
    task,
    together,
    watch,
    worker_for,
)

PROMPTS = [random_ids(length, seed) for length, seed in [(3, 0), (21, 1), (9, 2), (9, 3), (21, 1), (1, 4)]]
LENGTHS = [5, 2, 5, 3, 4, 3]


async def check_batch(worker, model):
    answers = await together(worker, [task(ids, max_tokens=n) for ids, n in zip(PROMPTS, LENGTHS, strict=True)])
    for ids, got in zip(PROMPTS, answers, strict=True):
        assert_matches_generate(model, ids, got)
    assert [len(got.token_ids) for got in answers] == LENGTHS
    return answers


@pytest.fixture(
    scope="module", params=sweep(FAMILIES.keys() | batching_checks.MASKS_PADDING_IN_STATE, fast={"gpt2", "lfm2"})
)
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save_family(folder, request.param)


def test_the_parameter_count_from_the_config_is_that_of_the_loaded_model(checkpoint):
    folder, model = checkpoint
    assert parameters_by_config(folder) == model.num_parameters()


async def test_a_batch_equals_generate_alone(checkpoint):
    folder, model = checkpoint
    async with worker_for(folder) as worker:
        shapes = watch(worker)
        first, *_ = await check_batch(worker, model)
        # transformers pads these two wrongly, which the start-up trials detect.
        if model.config.model_type not in ("recurrent_gemma", "rwkv"):
            assert shapes[0] in [(5, 21), (6, 21)]
        more = await answer(worker, task(PROMPTS[0], prefix=first.text, prefix_ids=first.token_ids, max_tokens=2))
        assert_matches_generate(model, PROMPTS[0] + first.token_ids, more)


async def test_a_model_that_ignores_its_mask_is_not_padded(tmp_path, monkeypatch):
    model = save_family(tmp_path, "gpt2")
    forward = hf.GPT2Model.forward
    monkeypatch.setattr(hf.GPT2Model, "forward", lambda *a, **named: forward(*a, **named | {"attention_mask": None}))
    async with worker_for(tmp_path) as worker:
        shapes = watch(worker)
        await check_batch(worker, model)
    assert (2, 9) in shapes  # Rows of equal length still run together.


async def test_a_cache_that_cannot_be_copied_is_not_shared(tmp_path, monkeypatch):
    model = save_family(tmp_path, "gpt2")
    reorder = hf.Cache.reorder_cache
    monkeypatch.setattr(hf.Cache, "reorder_cache", lambda self, rows: reorder(self, rows.flip(0).roll(1)))
    async with worker_for(tmp_path) as worker:
        answers = await check_batch(worker, model)
    assert not any(got.cached_tokens for got in answers)


@pytest.mark.slow
async def test_rounding_does_not_fail_the_trials_but_bars_padding_of_an_untested_state(tmp_path, monkeypatch):
    save_family(tmp_path, "lfm2")
    async with TransformersWorker(tmp_path, device="cpu", dtype="bfloat16") as worker:
        assert support_of(worker) == batching_checks.BatchingSupport(True, True, True, True)
    monkeypatch.setattr(batching_checks, "MASKS_PADDING_IN_STATE", frozenset())
    async with worker:
        assert support_of(worker) == batching_checks.BatchingSupport(
            batching=True, padding=False, cache_sharing=True, continuation=True
        )


def test_the_trials_allow_for_the_rounding_of_large_logits():
    logits, noise = torch.randn(2, 3, 1000, generator=torch.Generator().manual_seed(0))
    logits = 2 * logits - 100  # GPT-2's logits are about this large.
    rounded, nudged, wrong = ((logits + size * noise).bfloat16().float() for size in (0, 0.1, 1))
    assert (
        batching_checks._relative_error(nudged, rounded, torch.bfloat16)
        < batching_checks._LOW_PRECISION_TOLERANCE
        < batching_checks._relative_error(wrong, rounded, torch.bfloat16)
    )


async def test_a_long_neighbour_does_not_change_rotary_frequencies(tmp_path):
    rotary = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8, "rope_theta": 100.0}
    config = small_config("phi3", rope_parameters=rotary, original_max_position_embeddings=64, pad_token_id=1)
    model = save_random(tmp_path, config)
    async with worker_for(tmp_path) as worker:
        short, _ = await together(worker, [task(PROMPTS[2]), task(random_ids(80, 0))])
    assert_matches_generate(model, PROMPTS[2], short)


async def test_padding_does_not_use_up_a_short_prompts_context(tmp_path):
    model, long = save_family(tmp_path, "gpt2"), random_ids(61, 0)
    async with worker_for(tmp_path) as worker:
        answers = await together(worker, [task(long), task(PROMPTS[0])])
    assert [(len(got.token_ids), got.finish_reason) for got in answers] == [(3, "length"), (8, "length")]
    assert_matches_generate(model, long, answers[0])
    assert_matches_generate(model, PROMPTS[0], answers[1])


@pytest.mark.parametrize("family", sweep(["t5", "bart"], fast={"bart"}))
async def test_encoder_decoders(tmp_path, family):
    sizes = {
        "t5": {"d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2},
        "bart": {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
    }
    config = hf.AutoConfig.for_model(family, vocab_size=VOCAB, d_model=32, decoder_start_token_id=0, **sizes[family])
    model = save_random(tmp_path, config, hf.AutoModelForSeq2SeqLM)
    model.generation_config.forced_eos_token_id = None
    async with worker_for(tmp_path) as worker:
        shapes = watch(worker, layer=lambda model: model.get_encoder().embed_tokens)
        first, *_ = await check_batch(worker, model)
        assert shapes[0] == (6, 21)
        more = await answer(worker, task(PROMPTS[0], prefix=first.text, prefix_ids=first.token_ids))
    turn = torch.tensor([[0, *first.token_ids]])
    assert_matches_generate(model, {"input_ids": torch.tensor(PROMPTS[:1]), "decoder_input_ids": turn}, more)
