"""SmolLM2's own weights, against transformers."""

from collections import Counter
from functools import cache, partial

import pytest
import torch
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM, AutoTokenizer

from scaffolding import Prompt, Sampling, Scaffold
from scaffolding.controllers import BeamSearch, BestOfN, MajorityVote, Sample
from scaffolding.testing import check_worker
from scaffolding.workers import TorchWorker

from tests.support import SMOL
from tests.support.models import admit_greedily, assert_matches, complete, reference_logits, run_on, set_overlap
from tests.support.smol import worker_fixture  # noqa: F401

QUESTIONS = [
    "Tom has 10 apples. He eats 3 and then buys 6 more. How many apples does he have now?",
    "Tom has 10 apples. He eats 3 and then buys 6 more. Why?",
    "Name three rivers.",
]


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="module")
def prompts(tokenizer):
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


async def test_a_chat_equals_generate_to_its_end(worker, model, tokenizer):
    question = "What is the capital of France?"
    ids = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)[
        "input_ids"
    ]
    expected = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=60)[0, len(ids) :].tolist()
    async with Scaffold(worker) as scaffold:
        result = await scaffold.run(Sample(), question, sampling=Sampling(temperature=0, max_tokens=60, logprobs=True))
    (candidate,) = result.candidates
    assert (list(candidate.token_ids), candidate.finish_reason) == (expected, "end")
    assert result.text == tokenizer.decode(expected, skip_special_tokens=True)
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (len(ids), len(expected))
    assert_matches(model, ids, candidate)


@pytest.mark.slow
async def test_a_seeded_vote_is_the_same_with_drafts_which_write_a_fifth_of_it(worker, monkeypatch):
    question, results = "Solve 3x + 7 = 22 for x, step by step.", {}
    async with Scaffold(worker) as scaffold:
        for mode in ("off", "on"):  # "off" indexes nothing, so "on" cannot draft from it
            monkeypatch.setattr(worker.engine.drafter, "mode", mode)
            sampling = Sampling(temperature=0.7, max_tokens=100)
            results[mode] = await scaffold.run(MajorityVote(n=4), question, sampling=sampling, seed=1)
    off, on = results.values()
    assert [each.token_ids for each in on.candidates] == [each.token_ids for each in off.candidates]
    assert off.usage.speculated_tokens == 0
    assert on.usage.speculated_tokens >= on.usage.completion_tokens / 5


async def test_batched_and_then_from_the_cache(worker, model, prompts):
    reference = cache(partial(reference_logits, model))  # greedy siblings need only one pass
    for _ in range(2):
        result = await complete(worker, prompts * 3, max_tokens=6)
        for prompt, candidate in zip(prompts * 3, result.candidates, strict=True):
            assert_matches(model, prompt, candidate, logits=reference(tuple(prompt), candidate.token_ids))
    assert result.usage.prompt_tokens - result.usage.cached_tokens == 9  # each sample's first decode


@pytest.mark.slow
async def test_bfloat16_is_about_as_close_as_in_transformers(model, prompts):
    result = await complete(TorchWorker(SMOL, dtype="bfloat16"), prompts[2:] * 2, temperature=1, max_tokens=24)
    half = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16)
    ours = theirs = 0.0
    for prompt, candidate in zip(prompts[2:] * 2, result.candidates, strict=True):
        tokens = candidate.token_ids
        exact, rounded = (
            reference_logits(each, prompt, tokens).log_softmax(1)[range(len(tokens)), tokens] for each in (model, half)
        )
        ours += (torch.tensor(candidate.logprobs) - exact).abs().sum()
        theirs += (rounded - exact).abs().sum()
    assert ours < 1.5 * theirs


async def test_continuation(worker, model, prompts):
    async def in_three_parts(ctx, _):
        return await ctx.generate(await ctx.generate(await ctx.generate(Prompt(token_ids=prompts[2]))))

    (candidate,) = (await run_on(worker, in_three_parts, max_tokens=5)).candidates
    assert candidate.tokens == 15
    assert_matches(model, prompts[2], candidate)


@pytest.mark.slow
async def test_chunked_prefill_and_forced_preemption(model, prompts, monkeypatch):
    set_overlap(monkeypatch, True)
    admit_greedily(monkeypatch)
    async with TorchWorker(SMOL, dtype="float32", prefill_tokens=13, cache_tokens=88) as worker:
        result = await complete(worker, prompts, max_tokens=16)
        stats = worker.engine.scheduler.stats
    assert stats.preemptions and stats.recomputed_tokens
    for prompt, candidate in zip(prompts, result.candidates, strict=True):
        assert candidate.tokens == 16
        assert_matches(model, prompt, candidate)


@pytest.mark.slow
async def test_sampled_frequencies(worker, model, tokenizer):
    prompt, draws = tokenizer.encode("My favourite animal is the"), 500
    top = reference_logits(model, prompt, [0])[0].double().topk(12)
    expected = (top.values / 0.7).softmax(0) * draws
    result = await complete(worker, [prompt] * draws, temperature=0.7, top_k=12, max_tokens=1)
    counts = Counter(candidate.token_ids[0] for candidate in result.candidates)
    assert set(counts) == set(top.indices.tolist())
    assert chisquare([counts[token] for token in top.indices.tolist()], expected).pvalue > 0.001


async def test_nested_samples_prefill_their_prompt_once(worker, tokenizer):
    prompt = Prompt(token_ids=tokenizer.encode("Seven geese flew over the harbour at dawn, and"))
    async with Scaffold(worker) as scaffold:
        result = await scaffold.run(MajorityVote(BestOfN(n=2), n=4), prompt, sampling=Sampling(max_tokens=4), seed=1)
    length, usage = len(prompt.token_ids), result.usage
    assert (usage.samples, usage.prompt_tokens, result.scored_by) == (8, 8 * length, "logprobs")
    assert usage.prompt_tokens - usage.cached_tokens == (length - 1) + 8  # one prefill, and each sample's first decode


async def test_a_search_step_prefills_nothing(worker, tokenizer):
    prompt = Prompt(token_ids=tokenizer.encode("Nobody in the village knew why the bell"))
    before = worker.engine.scheduler.stats.prefilled_tokens
    async with Scaffold(worker) as scaffold:
        search = BeamSearch(n=4, branching=2, step=None, step_tokens=5)
        result = await scaffold.run(search, prompt, sampling=Sampling(max_tokens=15, ignore_eos=True), seed=1)
    length, usage = len(prompt.token_ids), result.usage
    assert (usage.samples, usage.completion_tokens) == (12, 60)
    assert usage.prompt_tokens - usage.cached_tokens == (length - 1) + 12
    assert worker.engine.scheduler.stats.prefilled_tokens - before == length - 1


@pytest.mark.slow
async def test_appended_text_is_what_the_model_reads(worker, model, tokenizer, prompts):
    async def nudged(ctx, _):
        start = await ctx.generate(Prompt(token_ids=prompts[2]), max_tokens=3)
        return (await ctx.generate(start.append(" Wait, the Nile"))).among([start])

    result = await run_on(worker, nudged, max_tokens=4)
    so_far = [*result.candidates[0].token_ids, *tokenizer.encode(" Wait, the Nile")]
    expected = model.generate(torch.tensor([prompts[2] + so_far]), do_sample=False, max_new_tokens=4)[0]
    assert result.text == tokenizer.decode(expected[len(prompts[2]) :])


async def test_a_stream_never_splits_a_character(worker):
    texts = []

    async def read(ctx, _):
        async with ctx.stream(Prompt(text="🦀🦀🦀🦀🦀🦀🦀🦀")) as stream:
            texts.extend([delta.text async for delta in stream])
        return stream.candidate

    result = await run_on(worker, read, max_tokens=10)
    assert "" in texts, "no character spanned tokens, so this proves nothing"
    assert "".join(texts) == result.text == "🦀" * 3


@pytest.mark.slow
async def test_the_contract(worker):
    await check_worker(worker)
