"""Small random checkpoints, and transformers as the reference for them. Nothing here needs a network."""

import asyncio

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from scaffolding import Prompt, Sampling, Scaffold
from scaffolding.workers.engine import client
from scaffolding.workers.engine.engine import Engine
from scaffolding.workers.engine.scheduler.admission import AdmissionEstimator

from tests.support import need_module

CORPUS = ["The sea was calm, and the boat came home.\n\nThen the storm came, and the sea was not calm. Yes."] * 4
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
VOCAB = 320


def on_each_runner(argument, values, *, interpreted):
    """Parametrize a test by `values` and by runner.

    Without a GPU, Triton's interpreter is slow, so it gets only the `interpreted` values: those that change a kernel.
    """
    cases = [(value, runner) for value in values for runner in ("reference", "cpu")]
    on_triton = values if torch.cuda.is_available() else interpreted
    cases += [pytest.param(value, "triton", marks=pytest.mark.slow) for value in on_triton]
    return pytest.mark.parametrize((argument, "runner"), cases, indirect=["runner"])


def few(runner, usual):
    """How many tokens to generate. Triton's interpreter is slow."""
    return 2 if runner == "triton" and not torch.cuda.is_available() else usual


def small_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def small_config(family="llama", **overrides):
    fields = {
        "vocab_size": VOCAB,
        "hidden_size": 96,
        "intermediate_size": 80,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 1024,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    return AutoConfig.for_model(family, **fields | overrides)


def save_random(folder, config, kind=AutoModelForCausalLM, seed=0, **save_options):
    """Weights are large enough that attention is sharp, and no bias or norm weight has its neutral value."""
    torch.manual_seed(seed)
    reference = {"attn_implementation": "eager"} if config.model_type == "gemma2" else {}  # the others ignore its cap
    model = kind.from_config(config, dtype=torch.float32, **reference).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(1 if "norm" in name.lower() and "weight" in name else 0, 0.15)
    model.save_pretrained(folder, **save_options)
    small_tokenizer().save_pretrained(folder)
    return model


def save_adapter(folder, base, **options):
    """A random LoRA adapter of the checkpoint in `base`. Returns it as PEFT itself loads it."""
    from peft import LoraConfig, PeftModel, get_peft_model

    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(**options))
    generator = torch.Generator().manual_seed(len(str(options)))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lora_" in name:
                weight.normal_(0, 0.15, generator=generator)
    model.save_pretrained(folder)
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder, torch_device="cpu").eval()


def assert_idle(worker):
    """The engine passes its audit, and holds no slot, row or request."""
    scheduler = worker.engine.scheduler
    scheduler.audit()
    assert scheduler.cache.available == scheduler.config.cache_tokens
    assert not (scheduler.running or scheduler.waiting or worker._callers)


def set_overlap(monkeypatch, on):
    """Make the engines that start from now on run with or without overlap scheduling, whatever their device."""
    monkeypatch.setattr(client, "Engine", lambda *parts, overlap: Engine(*parts, overlap=on))


def admit_greedily(monkeypatch):
    """Make the engine underestimate every answer, which forces preemption."""
    monkeypatch.setattr(AdmissionEstimator, "fits", lambda self, available: len(self._steps) <= available)


def edit_weights(folder, change):
    """Rewrite a checkpoint's tensors. `change` edits the dict of them in place."""
    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    change(tensors)
    file.unlink()  # a loaded model may still map the old file
    save_file(tensors, file, {"format": "pt"})


def make_embedding_nan(folder, token):
    edit_weights(folder, lambda tensors: tensors["model.embed_tokens.weight"][token].fill_(torch.nan))


def random_ids(length, seed):
    return torch.randint(2, VOCAB, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


@torch.no_grad()
def reference_logits(model, prompt, completion):
    """[len(completion), V]: what each token of the completion was drawn from, in one uncached pass."""
    ids = torch.tensor([[*prompt, *completion[:-1]]], device=model.device)
    return model(ids).logits[0, len(prompt) - 1 :].float().cpu()


def assert_matches(model, prompt, candidate, *, greedy=True, tolerance=1e-3, logits=None):
    """The candidate has transformers' log-probabilities. `logits` saves computing `reference_logits` again."""
    logprobs = (reference_logits(model, prompt, candidate.token_ids) if logits is None else logits).log_softmax(1)
    tokens = torch.tensor(candidate.token_ids)
    if greedy:
        assert logprobs.argmax(1).tolist() == list(candidate.token_ids)
    expected = logprobs.gather(1, tokens[:, None])[:, 0]
    torch.testing.assert_close(torch.tensor(candidate.logprobs), expected, atol=tolerance, rtol=0)


async def run_on(worker, controller, seed=0, **sampling):
    async with Scaffold(worker) as scaffold:
        options = {"temperature": 0, "logprobs": True, "ignore_eos": True, "max_tokens": 8} | sampling
        return await scaffold.run(controller, "unused", sampling=Sampling(**options), seed=seed)


async def complete(worker, prompts, seed=0, **sampling):
    """A result whose candidates answer `prompts`, lists of token ids that all arrive together."""

    async def everything(ctx, _):
        candidates = await asyncio.gather(*(ctx.generate(Prompt(token_ids=ids)) for ids in prompts))
        return candidates[0].among(candidates)

    return await run_on(worker, everything, seed, **sampling)


async def assert_follows(worker, model, tokens=16):
    """A running worker gives transformers' greedy tokens for siblings, from its cache, and in a continuation."""
    trunk = random_ids(60, 1)
    prompts = [trunk + random_ids(length, length) for length in (1, 2, 12, 30)] + [random_ids(3, 3)]
    result = await complete(worker, prompts, max_tokens=tokens)
    for prompt, candidate in zip(prompts, result.candidates, strict=True):
        assert_matches(model, prompt, candidate)
    plain = await complete(worker, prompts[:1], max_tokens=2, logprobs=False)  # on a GPU its head is in a graph
    assert plain.candidate.token_ids == result.candidate.token_ids[:2]

    async def in_two_parts(ctx, _):
        return await ctx.generate(await ctx.generate(Prompt(token_ids=[*trunk, 7])))

    result = await run_on(worker, in_two_parts, max_tokens=tokens)
    assert len(result.candidate.token_ids) == 2 * tokens
    assert_matches(model, [*trunk, 7], result.candidate)
    assert result.usage.prompt_tokens - result.usage.cached_tokens == 2, "each part should compute one token of input"


async def assert_forks_and_survives_preemption(make_worker, folder, model, monkeypatch):
    """Two answers that outgrow the cache, and then forks from the middle of the later one, are transformers'."""
    admit_greedily(monkeypatch)
    trunk = random_ids(24, 1)
    prompts = [[*trunk, 5], [*trunk, 6, 7]]
    async with make_worker(folder, cache_tokens=30) as worker:
        first = await complete(worker, prompts, max_tokens=3)
        assert worker.engine.scheduler.stats.preemptions
        forks = [[*prompts[1], first.candidates[1].token_ids[0], last] for last in (8, 9)]
        second = await complete(worker, forks, max_tokens=1)
        assert second.usage.cached_tokens >= 2 * len(trunk)
        assert_idle(worker)
    for prompt, candidate in zip(prompts + forks, [*first.candidates, *second.candidates], strict=True):
        assert_matches(model, prompt, candidate)


async def assert_adapts(make_worker, folder, model, adapter_folder):
    """An adapter on every linear layer gives PEFT's tokens, in one batch with the base model."""
    need_module("peft")
    adapted = save_adapter(adapter_folder, folder, r=4, lora_alpha=2, target_modules="all-linear")
    prompt = random_ids(5, 1)
    async with make_worker(folder, adapters={"tuned": adapter_folder}) as worker:
        results = await asyncio.gather(
            *(complete(worker, [prompt], max_tokens=2, adapter=name) for name in ("tuned", None))
        )
    for reference, result in zip((adapted, model), results, strict=True):
        assert_matches(reference, prompt, result.candidate)
