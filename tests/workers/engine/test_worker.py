"""The engine's life: bad checkpoints, limits, cancellation, crashes and closing."""

import asyncio
import json
import random
import shutil
import subprocess
import sys

import pytest

from scaffolding import (
    Budget,
    Candidate,
    ConfigError,
    GenerateTask,
    Prompt,
    PromptError,
    Sampling,
    Scaffold,
    ScaffoldClosed,
    WorkerError,
    WorkerLost,
)
from scaffolding.controllers import BeamSearch, MajorityVote, Sample
from scaffolding.workers import TorchWorker, connect
from scaffolding.workers.common import devices
from scaffolding.workers.engine.models import linear
from scaffolding.workers.engine.runner.reference import attention

from tests.support import SST2, until
from tests.support.models import (
    admit_greedily,
    assert_idle,
    assert_matches,
    complete,
    make_embedding_nan,
    random_ids,
    run_on,
    save_random,
    small_config,
)

ENDLESS = Sampling(max_tokens=1000, ignore_eos=True)


@pytest.fixture
def copy(small, tmp_path):
    return shutil.copytree(small[0], tmp_path / "model")


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"architectures": ["LlamaForQuestionAnswering"]}, "is a LlamaForQuestionAnswering, which cannot generate"),
        ({"model_type": "mamba", "architectures": None}, "cannot run.*use TransformersWorker"),
        ({"model_type": "mystery"}, "model type 'mystery'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "use it as a reward"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with hqq"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "does not call for, such as model.layers.1"),
        ({"intermediate_size": 64}, r"as \(80, 96\)"),
    ],
)
async def test_a_config_that_would_compute_the_wrong_thing_is_refused(copy, make_worker, fields, message):
    edit(copy / "config.json", **fields)
    with pytest.raises(ConfigError, match=message):
        await make_worker(copy).start()


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", "{", "Cannot read"),
        ("tokenizer.json", None, "no tokenizer"),
        ("model.safetensors", None, "no whole weights"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1", "no whole weights"),
    ],
)
async def test_a_damaged_folder(copy, make_worker, file, content, message):
    (copy / file).unlink() if content is None else (copy / file).write_text(content)
    with pytest.raises(ConfigError, match=message):
        await make_worker(copy).start()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instrukt", "check its spelling"),
        ("./nowhere", "not a folder"),
        ("ftp://x", "'ftp:'"),
        ("", "spec"),
    ],
)
def test_a_bad_spec(spec, message):
    with pytest.raises(ConfigError, match=message):
        connect(spec)


def test_connect_tells_generators_from_classifiers(small):
    assert [type(connect(spec)).__name__ for spec in (str(small[0]), SST2)] == ["TorchWorker", "ClassifierWorker"]


@pytest.mark.parametrize("options", [{"device": "gpu"}, {"device": "cuda:99"}, {"dtype": "int8"}, {"max_batch": 0}])
def test_bad_arguments(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        TorchWorker("any", **options)


async def test_every_eos_id_of_the_generation_config_ends_a_turn(overlap, copy, make_worker):
    prompt = random_ids(5, 1)
    tokens = (await complete(make_worker(copy), [prompt])).candidates[0].token_ids
    edit(copy / "generation_config.json", eos_token_id=[1, tokens[3]])
    (ended,) = (await complete(make_worker(copy), [prompt], ignore_eos=False)).candidates
    assert (ended.token_ids, ended.finish_reason) == (tokens[: tokens.index(tokens[3]) + 1], "end")


async def test_the_context_ends_a_path_but_refuses_a_prompt(overlap, make_worker):
    async with make_worker(max_context=20) as worker, Scaffold(worker) as scaffold:
        search = BeamSearch(n=4, step=None, step_tokens=5)
        result = await scaffold.run(search, Prompt(token_ids=random_ids(10, 1)), sampling=ENDLESS, seed=1)
        assert {(path.tokens, path.finish_reason) for path in result.candidates} == {(10, "length")}
        full = await scaffold.run(search, Candidate(prompt=Prompt(token_ids=[5]), text="zq" * 100))
        assert (full.candidate.finish_reason, full.usage.completion_tokens) == ("length", 0)
        with pytest.raises(PromptError, match="20 tokens"):
            await scaffold.run(search, Prompt(token_ids=random_ids(20, 1)))


async def test_a_cancelled_generation_frees_its_memory_and_is_counted(overlap, make_worker):
    async def impatient(ctx, prompt):
        async with ctx.stream(prompt) as stream:
            await anext(stream)
        assert_idle(worker)
        return stream.candidate

    async with make_worker() as worker, Scaffold(worker) as scaffold:
        result = await scaffold.run(impatient, "The sea", sampling=ENDLESS)
    assert result.candidates[0].finish_reason == "pruned"
    assert 0 < result.usage.completion_tokens == len(result.candidates[0].token_ids) < 1000


async def test_cancelling_twice_loses_no_usage(make_worker):
    async def insistent(ctx, prompt):
        task = asyncio.create_task(ctx.generate(prompt))
        await until(lambda: worker.engine.scheduler.stats.steps > 2)
        while task.cancel():  # noqa: ASYNC110
            await asyncio.sleep(0)
        return Candidate(prompt=prompt)

    async with make_worker(device="cpu") as worker, Scaffold(worker) as scaffold:
        result = await scaffold.run(insistent, "The sea", sampling=ENDLESS)
        assert result.usage.completion_tokens == worker.engine.scheduler.stats.decoded_tokens


@pytest.mark.parametrize("seed", range(3))
async def test_random_runs_leak_no_page_slot_or_reservation(overlap, seed, make_worker, small, monkeypatch):
    admit_greedily(monkeypatch)
    rng, accounts, finished = random.Random(seed), [], []

    async def erratic(ctx, x):
        accounts.extend(ctx._limits.accounts)
        parent = await ctx.generate(x, max_tokens=rng.randint(1, 12))
        forks = [asyncio.create_task(ctx.generate(parent, max_tokens=rng.randint(1, 25))) for _ in range(4)]
        await asyncio.sleep(rng.random() / 50)
        forks.pop(rng.randrange(4)).cancel()
        done, _ = await asyncio.wait(forks, return_when=asyncio.FIRST_COMPLETED)  # the rest are abandoned
        finished.append([task.result() for task in done if not task.exception()])
        return parent

    async with make_worker(max_batch=4, cache_tokens=70, prefill_tokens=8) as worker, Scaffold(worker) as scaffold:
        options = {"sampling": Sampling(ignore_eos=True, logprobs=True), "budget": Budget(tokens=150)}
        prompts = [Prompt(token_ids=random_ids(rng.randint(1, 20), index % 3)) for index in range(10)]
        runs = [asyncio.create_task(scaffold.run(MajorityVote(erratic, n=3), prompt, **options)) for prompt in prompts]
        await until(lambda: finished)
        for run in runs[::3]:
            run.cancel()
        results = await asyncio.gather(*runs, return_exceptions=True)
        assert_idle(worker)
        pool = scaffold._scheduler.pool("generator")
        assert (pool.queued, pool.replicas[0].busy) == (0, 0)
    assert all(result.usage.completion_tokens <= 150 for index, result in enumerate(results) if index % 3)
    assert all(account.reserved == 0 and account.spent <= account.limit for account in accounts)
    for candidate in (candidate for forks in finished for candidate in forks):
        assert_matches(small[1], candidate.prompt.token_ids, candidate, greedy=False)


def crash(worker):
    def fail(*_):
        raise RuntimeError("device on fire")

    worker.engine.runner.launch = fail


async def test_a_crash_reaches_every_waiter(overlap, make_worker):
    async with make_worker(max_batch=2) as worker, Scaffold(worker) as scaffold:
        runs = [asyncio.create_task(scaffold.run(MajorityVote(n=3), "Hi", sampling=ENDLESS)) for _ in range(3)]
        await until(lambda: worker.engine.scheduler.running)
        crash(worker)
        for run in [*runs, scaffold.run(Sample(), "Later")]:
            with pytest.raises(WorkerLost, match=r"crashed.*device on fire"):
                await run


async def test_a_crashed_replicas_tasks_move_to_another(make_worker):
    async with make_worker() as first, make_worker() as second:
        expected = await run_on(second, MajorityVote(n=3), temperature=1)
        crash(first)
        result = await run_on([first, second], MajorityVote(n=3), temperature=1)
    assert [c.token_ids for c in result.candidates] == [c.token_ids for c in expected.candidates]
    assert {span.attempts for span in result.trace.spans if span.kind == "generate"} == {2}


async def test_logits_that_are_not_finite_fail_their_sample_alone(overlap, copy, make_worker, small):
    make_embedding_nan(copy, 7)

    async def both(ctx, _):
        return (await ctx.gather(Sample(), [Prompt(token_ids=[4, 7, 9]), Prompt(token_ids=[5, 6])]))[0]

    result = await run_on(make_worker(copy), both)
    assert [(type(error), "not finite" in str(error)) for error in result.errors] == [(WorkerError, True)]
    assert_matches(small[1], [5, 6], result.candidates[0])


async def test_closing_with_work_in_flight_and_closing_twice(overlap, make_worker):
    worker = make_worker()
    scaffold = Scaffold(worker)
    run = asyncio.create_task(scaffold.run(MajorityVote(n=40), "Hi", sampling=ENDLESS))
    await until(lambda: worker._engine and worker.engine.scheduler.running)
    thread = worker.engine._thread
    await asyncio.gather(scaffold.close(), scaffold.close())
    await worker.close()
    with pytest.raises(ScaffoldClosed):
        await run
    assert not thread.is_alive()


@pytest.mark.slow
def test_exiting_without_closing(small):
    script = f"""
import threading, time
from scaffolding import Sampling, Scaffold
from scaffolding.controllers import MajorityVote, Sample
from scaffolding.workers import TorchWorker
scaffold = Scaffold(TorchWorker({str(small[0])!r}, max_batch=4))
print(scaffold.run_sync(Sample(), "Hi", sampling=Sampling(max_tokens=3, ignore_eos=True)).usage.completion_tokens)
def endless():
    try:
        scaffold.run_sync(MajorityVote(n=5000), "Hi", sampling=Sampling(ignore_eos=True))
    except Exception:
        pass
threading.Thread(target=endless, daemon=True).start()
time.sleep(1)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout, done.stderr) == (0, "3\n", "")


async def test_models_that_start_together_share_the_memory(make_worker, monkeypatch):
    monkeypatch.setattr(devices, "cache_bytes", lambda device, free: 2**20)
    workers = [make_worker(cache_tokens=None, device="cpu") for _ in range(3)]
    async with Scaffold(workers[0], roles={"critic": workers[1]}), workers[2]:
        tokens = [worker.engine.scheduler.config.cache_tokens for worker in workers]
    assert tokens == [1024, 1024, 2048]  # 512 bytes a token


@pytest.mark.parametrize("private_operators", [True, False])
async def test_a_16_bit_checkpoint_in_float32(private_operators, make_worker, tmp_path, monkeypatch):
    def gone(*_):
        raise AttributeError

    if not private_operators:
        for module, name in (linear, "_mkldnn_packed"), (linear, "_fbgemm_fp16"), (attention, "_attend_fused"):
            monkeypatch.setattr(module, name, gone)
        monkeypatch.setattr(attention, "_fused_works", attention._fused_works.__wrapped__)
    model = save_random(tmp_path, small_config(attention_bias=True))
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    model.save_pretrained(tmp_path)
    prompt = random_ids(70, 1)
    for candidate in (await complete(make_worker(tmp_path, device="cpu"), [prompt] * 3, temperature=1)).candidates:
        assert_matches(model, prompt, candidate, greedy=False, tolerance=1e-4)


async def test_an_emit_that_raises_fails_only_its_own_request(make_worker):
    def broken(_):
        raise BrokenPipeError

    def task(tokens):
        sampling = Sampling(max_tokens=tokens, ignore_eos=True)
        return GenerateTask(prompt=Prompt(token_ids=random_ids(5, 1)), sampling=sampling, stream=True)

    async with make_worker() as worker:
        deltas = []
        failed, last = await asyncio.gather(
            worker.generate(task(200), broken), worker.generate(task(8), deltas.append), return_exceptions=True
        )
        assert (type(failed), sum(delta.completion_tokens for delta in [*deltas, last])) == (BrokenPipeError, 8)
        assert_idle(worker)
