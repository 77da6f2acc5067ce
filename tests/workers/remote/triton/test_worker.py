"""`TritonWorker` against real Triton, and its parts that need no server."""

import asyncio
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from scaffolding import Budget, ConfigError, Delta, GenerateTask, Prompt, PromptTooLong, Sampling, WorkerUnavailable
from scaffolding.controllers import BeamSearch, MajorityVote, Sample
from scaffolding.errors import TimedOut
from scaffolding.testing import check_worker
from scaffolding.workers import TritonWorker, connect
from scaffolding.workers.common.text.detokenizer import TurnStart
from scaffolding.workers.remote.triton.batch_gate import BatchGate
from scaffolding.workers.remote.triton.text import TextProcessor

from tests.support import missing, until
from tests.support.models import CORPUS, TEMPLATE, small_config, small_tokenizer
from tests.support.scripts import run
from tests.support.servers import INSTALLED, free_port, serving

TOKENIZER = small_tokenizer()


def tokens(text):
    return [TOKENIZER.decode(token) for token in TOKENIZER.encode(text)]


def task(**sampling):
    return GenerateTask(prompt=Prompt("Q?"), sampling=Sampling(**sampling))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    python = INSTALLED / "triton/bin/python"
    if not python.exists():
        missing("Triton is not installed: run `make servers`")
    folder = tmp_path_factory.mktemp("triton")
    small_config().save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    script = Path(__file__).with_name("deployment.py")
    with serving(python, script, "{port}", folder, health="/v2/models/llm/ready") as running:
        yield f"triton://127.0.0.1:{running.port}", folder


@pytest.fixture
async def triton(server):
    base, folder = server
    log = folder / "batches.jsonl"
    deployment = SimpleNamespace(
        base=base,
        url=f"{base}/llm",
        tokenizer=folder,
        hold=folder / "hold",
        says=lambda reply: (folder / "reply.json").write_text(json.dumps(reply)),
        batches=lambda: [json.loads(line) for line in log.read_text().split("\n")[:-1]],
    )
    deployment.says(tokens(CORPUS[0]))
    # Batches run in turn, so after this one no request that an earlier test abandoned is left.
    await run(Sample(), TritonWorker(deployment.url))
    log.write_text("")
    yield deployment
    deployment.hold.unlink(missing_ok=True)


@pytest.mark.parametrize("with_tokenizer", [True, False])
@pytest.mark.slow
async def test_contract(triton, with_tokenizer):
    await check_worker(TritonWorker(triton.url, tokenizer=triton.tokenizer if with_tokenizer else None))


async def test_a_vote(triton, caplog):
    triton.says(tokens("It is 4"))
    worker = connect(f"{triton.url}?tokenizer={triton.tokenizer}")
    result = await run(MajorityVote(n=20), worker, sampling=Sampling(max_tokens=50, temperature=0.5, top_k=7))
    prompt = "<s>user\nQ?</s><s>assistant\n"
    assert (result.answer, result.errors, worker.name, worker.capacity) == ("4", (), triton.url, 16)
    assert {candidate.finish_reason for candidate in result.candidates} == {"end"}
    assert result.usage.completion_tokens == 20 * (len(tokens("It is 4")) + 1)
    assert result.usage.prompt_tokens == 20 * len(tokens(prompt))
    batches = triton.batches()
    assert [text for batch in batches for text in batch.pop("prompts")] == [prompt] * 20
    assert all(batch == {"max_length": 50, "temperature": 0.5, "top_k": 7, "top_p": 1.0} for batch in batches)
    assert "All 20 samples" in caplog.text and "0.3.1 ignore temperature" in caplog.text


@pytest.mark.parametrize("with_tokenizer", [True, False])
@pytest.mark.slow
async def test_a_long_prompt_fails_alone(triton, with_tokenizer):
    # The second has more bytes than the long ones have tokens, so without a tokenizer it is a suspect too.
    prompts = ["Q?", "x" * 400, " sea" * 300, "Q2?", " sea" * 250, "Q3?"]
    triton.hold.touch()
    async with TritonWorker(triton.url, tokenizer=triton.tokenizer if with_tokenizer else None) as worker:
        first = asyncio.create_task(worker.generate(task(), pytest.fail))
        await until(triton.batches)
        attempts = [worker.generate(GenerateTask(prompt=Prompt(text=text)), pytest.fail) for text in prompts]
        together = asyncio.gather(*attempts, return_exceptions=True)
        await asyncio.sleep(0.3)  # long enough to reach Triton's queue, where they become one batch
        triton.hold.unlink()
        outcomes, _ = await asyncio.gather(together, first)
    assert any(prompts[2] in batch["prompts"] and len(batch["prompts"]) > 1 for batch in triton.batches())
    assert [type(each) if isinstance(each, Exception) else each.text for each in outcomes] == [
        PromptTooLong if text.startswith(" sea") else CORPUS[0] for text in prompts
    ]


@pytest.mark.slow
async def test_another_clients_long_prompt_is_worth_another_try(triton):
    triton.says("The sum of prompt length (9000.0) should not exceed max_num_tokens (8192)")
    async with TritonWorker(triton.url) as worker:
        with pytest.raises(WorkerUnavailable, match="batched this request with a prompt that is too long"):
            await worker.generate(task(), pytest.fail)
    assert len(triton.batches()) == 3


@pytest.mark.slow
async def test_beam_search_cuts_steps_here_and_counts_what_the_server_wrote(triton):
    triton.says(tokens("Step.\n\nMore."))
    worker = TritonWorker(triton.url, tokenizer=triton.tokenizer)
    result = await run(BeamSearch(n=2, branching=2, max_steps=2), worker, reward=lambda candidate: 1.0)
    assert result.text == "Step.\n\nStep.\n\nMore."
    assert triton.batches()[-1]["prompts"][0].endswith("assistant\nStep.\n\n")
    assert result.usage.completion_tokens == 4 * (len(tokens("Step.\n\nMore.")) + 1)


@pytest.mark.slow
async def test_without_a_tokenizer_bytes_are_tokens_and_nothing_is_templated(triton, caplog):
    triton.says(["It", " is", " 4", " 海"])
    result = await run(Sample(), TritonWorker(triton.url), prompt="Où?")
    assert (result.text, result.usage.completion_tokens, result.usage.prompt_tokens) == ("It is 4 海", 12, 0)
    assert triton.batches()[0]["prompts"] == ["Où?"]
    assert "applies no chat template" in caplog.text


@pytest.mark.parametrize("with_tokenizer", [True, False])
@pytest.mark.slow
async def test_a_budget_bounds_what_the_server_writes(triton, with_tokenizer):
    triton.says(tokens("First take 12 and" * 9))
    worker = TritonWorker(triton.url, tokenizer=triton.tokenizer if with_tokenizer else None)
    result = await run(MajorityVote(n=9), worker, sampling=Sampling(max_tokens=20), budget=Budget(tokens=70))
    assert sum(batch["max_length"] * len(batch["prompts"]) for batch in triton.batches()) == 70
    assert (result.usage.completion_tokens, result.stop_reason, result.answer) == (70, "budget", None)


@pytest.mark.slow
async def test_different_options_never_share_a_batch(triton):
    async with TritonWorker(triton.url) as worker:
        tasks = [task(temperature=at % 3, max_tokens=2 + at % 2) for at in range(16)]
        deltas = await asyncio.gather(*(worker.generate(each, pytest.fail) for each in tasks))
    assert [delta.text for delta in deltas] == ["".join(tokens(CORPUS[0])[: 2 + at % 2]) for at in range(16)]


@pytest.mark.slow
async def test_a_cancelled_request_is_charged_in_full_and_still_keeps_other_options_out(triton):
    triton.hold.touch()
    async with TritonWorker(triton.url) as worker:
        charged, spared = [], []
        sent = [asyncio.create_task(worker.generate(task(max_tokens=9), charged.append))]
        await until(triton.batches)
        sent.append(asyncio.create_task(worker.generate(task(max_tokens=9), charged.append)))  # queued in Triton
        unsent = asyncio.create_task(worker.generate(task(max_tokens=8), spared.append))
        await asyncio.sleep(0)
        for each in (*sent, unsent):
            each.cancel()
        await asyncio.wait([*sent, unsent])
        other = asyncio.create_task(worker.generate(task(max_tokens=2), pytest.fail))
        await asyncio.sleep(0.2)  # long enough to reach Triton's queue, were it let through
        triton.hold.unlink()
        assert (await other).text == "The sea"
    assert ([delta.completion_tokens for delta in charged], spared) == ([9, 9], [])
    assert [batch["max_length"] for batch in triton.batches()] == [9, 9, 2]


@pytest.mark.slow
async def test_a_batch_spoiled_by_another_client_is_worth_another_try(triton):
    async with TritonWorker(triton.url) as ours, TritonWorker(triton.url) as theirs, asyncio.timeout(60):
        while True:  # whether Triton merges two requests is a matter of timing
            both = [(ours, 1), (theirs, 2)] * 6
            attempts = [worker.generate(task(temperature=value), pytest.fail) for worker, value in both]
            outcomes = await asyncio.gather(*attempts, return_exceptions=True)
            if errors := [outcome for outcome in outcomes if isinstance(outcome, Exception)]:
                break
    assert all(type(error) is WorkerUnavailable and "another client's options" in str(error) for error in errors)


@pytest.mark.slow
async def test_a_failure_of_the_model_is_quoted_and_not_retried_here(triton):
    triton.says("out of blocks")
    deltas = []
    async with TritonWorker(triton.url) as worker:
        with pytest.raises(WorkerUnavailable, match=r"500: RuntimeError: out of blocks$"):
            await worker.generate(task(), deltas.append)
    assert (len(triton.batches()), deltas) == (1, [Delta(lower_bound=True)])


@pytest.mark.slow
async def test_a_silent_server_times_out(triton):
    triton.hold.touch()
    with pytest.raises(TimedOut, match="did not answer"):
        async with TritonWorker(triton.url, timeout=1) as worker:
            await worker.generate(task(), lambda _: None)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("absent", {}, "Cannot use the model 'absent'"),
        ("other", {}, "lacks the tensors max_length, temperature, top_k, top_p"),
        ("llm", {"sampling": Sampling(min_p=0.1)}, "cannot honour the sampling option min_p"),
        ("llm", {"sampling": Sampling(confidence=True)}, "cannot honour the sampling option confidence"),
        ("llm", {"prompt": Prompt(token_ids=[1])}, "not token ids"),
        ("llm", {"prompt": [{"role": "system", "content": "A"}, {"role": "user", "content": "B"}]}, "a tokenizer"),
    ],
)
@pytest.mark.slow
async def test_what_the_deployment_cannot_do_is_a_clear_error(triton, model, options, message):
    with pytest.raises(ConfigError, match=message):
        await run(Sample(), TritonWorker(f"{triton.base}/{model}"), **options)


async def test_no_server():
    with pytest.raises(WorkerUnavailable, match="connection"):
        await run(Sample(), TritonWorker(f"triton://127.0.0.1:{free_port()}/llm"))


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("triton://localhost/llm", "triton://localhost:8000/llm"),
        ("triton://me:hunter2@localhost:81/llm/?key=hunter2", "triton://localhost:81/llm"),
        ("https://localhost/proxy/llm", "https://localhost/proxy/llm"),
    ],
)
def test_urls(url, name):
    assert TritonWorker(url).name == name


@pytest.mark.parametrize("url", ["triton://localhost:8000", "triton://me:hun/ter2@localhost/llm", "llm", None])
def test_a_bad_url_is_not_repeated(url):
    with pytest.raises(ConfigError, match=r"^A Triton URL looks like triton://host:8000/NAME[a-z ,-]*\.$"):
        TritonWorker(url)


@pytest.mark.parametrize(("count", "used", "reason"), [(96, 97, "end"), (97, 100, "length"), (104, 100, "length")])
def test_a_reply_near_the_limit_counts_as_cut_off(count, used, reason):
    delta = TextProcessor(TOKENIZER).to_delta(" sea" * count, Sampling(max_tokens=100), TurnStart(), 5)
    assert (delta.completion_tokens, delta.finish_reason) == (used, reason)


def test_a_sentencepiece_model_gets_one_bos_and_no_continuation():
    backend = Tokenizer(models.WordLevel({"<s>": 0, "▁of": 1, "▁the": 2}, unk_token="<s>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    text = TextProcessor(PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", chat_template=TEMPLATE))
    assert text.render(task())[0] == "user\nQ?</s><s>assistant\n"
    assert not text.can_continue


async def test_the_gate_is_fair_and_bounded():
    gate, admitted = BatchGate(2), []

    async def acquire(name):
        await gate.acquire(name[0])
        admitted.append(name)

    waiting = [asyncio.create_task(acquire(name)) for name in ("a1", "b1", "a2", "b2", "b3")]
    for expected in (["a1"], ["b1", "b2"], [], ["a2"], ["b3"]):
        await asyncio.sleep(0)
        assert admitted == expected
        admitted.clear()
        gate.release()
    await asyncio.gather(*waiting)
