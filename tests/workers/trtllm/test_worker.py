"""`TensorRTLLMWorker` on stand-ins for an old and a new release, and on the real library where it is installed."""

import asyncio
import importlib.util
import json
import shutil
import sys
from pathlib import Path

import pytest

from scaffolding import (
    ConfigError,
    GenerateTask,
    Prompt,
    PromptError,
    PromptTooLong,
    Sampling,
    Scaffold,
    ToolSpec,
    WorkerError,
    WorkerLost,
)
from scaffolding.controllers import BeamSearch, MajorityVote, Sample
from scaffolding.testing import check_worker
from scaffolding.workers import TensorRTLLMWorker, connect

from tests.controllers import trtllm_protocol
from tests.support import SMOL, until
from tests.support.images import solid
from tests.support.models import CORPUS, small_config, small_tokenizer
from tests.support.scripts import run
from tests.workers.trtllm.standin import (
    IMAGE_TOKENS,
    NEW,
    OLD,
    OLDEST,
    EngineDeadError,
    Library,
    RequestError,
    is_greedy,
)

TOKENIZER = small_tokenizer()
OTHER_END = 0  # A second EOS token, which only generation_config.json names.
both_releases = pytest.mark.parametrize("library", [OLD, NEW], indirect=True)


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint")
    small_config().save_pretrained(path)
    TOKENIZER.save_pretrained(path)
    (path / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, OTHER_END]}))
    return path


@pytest.fixture
def library(request, monkeypatch):
    return Library(getattr(request, "param", NEW), reply=ids(CORPUS[0] * 50)).install(monkeypatch)


async def sample(worker, prompt="Q?", **sampling):
    result = await run(Sample(), worker, prompt=prompt, sampling=Sampling(**{"max_tokens": 40} | sampling))
    return result.candidates[0]


@pytest.mark.skipif(not importlib.util.find_spec("tensorrt_llm"), reason="tensorrt_llm is not installed")
async def test_contract_on_the_real_library():
    await check_worker(TensorRTLLMWorker(SMOL, max_batch_size=16, kv_cache_config={"free_gpu_memory_fraction": 0.3}))


@pytest.mark.parametrize("burst", [1, 5])
@pytest.mark.parametrize(
    ("library", "backend"), [(OLD, "pytorch"), (OLD, "tensorrt"), (NEW, "pytorch")], indirect=["library"]
)
async def test_contract(library, folder, backend, burst):
    library.burst = burst
    await check_worker(TensorRTLLMWorker(folder, backend=backend))
    assert [(llm.backend, llm.shut_down) for llm in library.llms] == [(backend, True)]
    assert all(result.finished or result.aborted for result in library.results)


@both_releases
async def test_the_identity_follows_a_built_engine(library, folder, tmp_path):
    copy, found = shutil.copytree(folder, tmp_path / "built"), []
    for weights in copy.glob("*.safetensors"):
        weights.unlink()
    for content in b"one", b"two", b"one":
        (copy / "rank0.engine").write_bytes(content)
        async with TensorRTLLMWorker(copy) as worker:
            found.append((await worker.model_identity())["weights"])
    assert found[0] == found[2] != found[1]


@both_releases
async def test_a_vote_samples_with_the_chat_template_and_true_usage(library, folder):
    library.reply = [*ids("It is 4"), 1]
    result = await run(MajorityVote(n=3), connect(f"trtllm:{folder}"))
    prompt = ids("<s>user\nQ?</s><s>assistant\n")
    assert (result.answer, result.text, result.candidates[0].finish_reason) == ("4", "It is 4", "end")
    assert [each.prompt_token_ids for each in library.results] == [prompt] * 3
    assert not any(is_greedy(each.params) for each in library.results)
    assert len({each.params.seed for each in library.results}) == 3
    usage = result.usage
    assert (usage.prompt_tokens, usage.cached_tokens) == (3 * len(prompt), 2 * (len(prompt) - 1))
    assert usage.completion_tokens == 3 * len(library.reply)


@pytest.mark.parametrize(
    ("library", "options", "answers"),
    [
        (OLDEST, {}, {"4", "5"}),
        (OLDEST, {"backend": "tensorrt"}, {"4", "5"}),
        (OLDEST, {"enable_trtllm_sampler": False}, {"5"}),
        (OLD, {}, {"4", "5"}),
        (NEW, {}, {"4", "5"}),
    ],
    indirect=["library"],
)
async def test_every_release_samples_and_a_greedy_sampler_is_noticed(library, folder, options, answers, caplog):
    library.reply = [*ids("It is 5"), 1]
    library.samples = [[*ids("It is 4"), 1], library.reply]
    result = await run(MajorityVote(n=4), TensorRTLLMWorker(folder, **options))
    assert {candidate.answer for candidate in result.candidates} == answers
    assert ("All 4 samples" in caplog.text) == (len(answers) == 1)


@pytest.mark.parametrize("layout", [trtllm_protocol.Older, trtllm_protocol.Newer])
def test_the_example_of_the_migration_guide(library, folder, layout, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tensorrt_llm.scaffolding", trtllm_protocol.built_in_controllers(layout))
    library.samples = [[*ids(text), 1] for text in ("It is 390", "It is 391", "It is 391")]
    page = (Path(__file__).parents[3] / "docs/reference/migration.md").read_text()
    example = page.split("```py\n")[1].split("```")[0]
    exec(example.replace("Qwen/Qwen3-8B", str(folder)), {"__name__": "__main__"})
    assert (capsys.readouterr().out, len(library.results)) == ("It is 391\n", 8)


async def test_a_second_end_token_has_its_logprob(library, folder):
    library.reply = [*ids("Yes"), OTHER_END]
    candidate = await sample(TensorRTLLMWorker(folder), logprobs=True)
    assert (candidate.text, candidate.logprobs) == ("Yes", (-2.0,) * len(library.reply))


@pytest.mark.parametrize("library", [OLDEST, NEW], indirect=True)
async def test_a_prompt_that_the_library_finds_too_long(library, folder):
    library.kv_cache_tokens = 16
    with pytest.raises(PromptTooLong, match="raise max_seq_len"):
        await sample(TensorRTLLMWorker(folder), Prompt(token_ids=[5] * 17))
    with pytest.raises(PromptTooLong, match="enable_chunked_prefill=True"):
        await sample(TensorRTLLMWorker(folder, max_num_tokens=8), Prompt(token_ids=[5] * 9))


@pytest.mark.parametrize("end", [1, OTHER_END])
@pytest.mark.parametrize(("library", "backend"), [(OLD, "tensorrt"), (NEW, "pytorch")], indirect=["library"])
async def test_every_end_token_ends_the_turn_unless_ignored(library, folder, backend, end):
    library.reply = [*ids("Yes"), end, *ids(" sea" * 40)]
    worker = TensorRTLLMWorker(folder, backend=backend)
    ended = await sample(worker)
    assert (ended.text, ended.finish_reason, library.results[0].finished) == ("Yes", "end", True)
    assert (await sample(worker, ignore_eos=True)).tokens == 40


async def test_a_stop_inside_a_token_cuts_the_text_and_aborts(library, folder):
    library.burst = 3
    candidate = await sample(TensorRTLLMWorker(folder), stop="ea wa")
    assert (candidate.text, candidate.finish_reason) == ("The sea wa", "stop")
    assert list(candidate.token_ids) == ids("The sea was")
    assert library.results[0].aborted


async def test_a_character_of_several_tokens_is_streamed_whole(library, folder):
    library.reply, deltas = [*ids("é海"), 1], []
    async with TensorRTLLMWorker(folder) as worker:
        await worker.generate(GenerateTask(prompt=Prompt("Q?"), stream=True), deltas.append)
    assert [delta.text for delta in deltas] == ["", "é", "", "", "海"]


async def test_a_continuation_keeps_the_sampled_tokens_and_takes_back_the_end(library, folder):
    letters = [token for letter in "sea" for token in ids(letter)]
    assert letters != ids("sea")
    library.reply = [*letters, 1]

    async def go_on(ctx, prompt):
        return await ctx.generate((await ctx.generate(prompt)).append("!"))

    result = await run(go_on, TensorRTLLMWorker(folder))
    first, second = (each.prompt_token_ids for each in library.results)
    assert second == [*first, *letters, *ids("!")]
    assert (result.text, list(result.candidates[0].token_ids)) == ("sea!sea", [*letters, *ids("!"), *letters, 1])


async def test_beam_search(library, folder):
    library.reply = ids("The sea.\n\nNot this.")
    result = await run(
        BeamSearch(n=4, branching=2, max_steps=9),
        TensorRTLLMWorker(folder),
        sampling=Sampling(max_tokens=2 * len(ids("The sea.\n\n"))),
    )
    assert (result.text, result.score) == ("The sea.\n\n" * 2, -2.0)


@both_releases
async def test_cancelling_aborts_and_counts_the_tokens(library, folder):
    library.pause_at, deltas = 5, []
    async with TensorRTLLMWorker(folder) as worker:
        running = asyncio.create_task(worker.generate(GenerateTask(prompt=Prompt("Q?")), deltas.append))
        await until(lambda: library.results and len(library.results[0].outputs[0].token_ids) == 5)
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
    assert library.results[0].aborted
    assert [(delta.completion_tokens, delta.finish_reason) for delta in deltas] == [(5, None)]


async def test_logprobs_are_the_sampled_tokens_and_alternatives_the_likeliest(library, folder):
    task = GenerateTask(prompt=Prompt("Q?"), sampling=Sampling(max_tokens=1, logprobs=True, top_logprobs=2))
    async with TensorRTLLMWorker(folder) as worker:
        delta = await worker.generate(task, pytest.fail)
    assert (delta.logprobs, delta.token_texts) == ((-2.0,), ("The",))
    assert delta.top_logprobs == (((TOKENIZER.decode(66), -1.0), (TOKENIZER.decode(67), -1.5)),)


@pytest.mark.parametrize("option", ["min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"])
@pytest.mark.parametrize(
    ("library", "backend", "applied"),
    [
        (OLD, "pytorch", False),
        ("1.3.0rc5", "pytorch", False),
        (OLD, "tensorrt", True),
        (NEW, "pytorch", True),
        ("1.10.0rc1", "pytorch", True),
    ],
    indirect=["library"],
)
async def test_options_that_a_release_would_ignore_are_refused(library, folder, backend, applied, option):
    sampling = sample(TensorRTLLMWorker(folder, backend=backend), **{option: 0.5})
    if not applied:
        with pytest.raises(ConfigError, match=f"cannot honour the sampling option {option}"):
            await sampling
        return
    await sampling
    (result,) = library.results
    assert getattr(result.params, option) == 0.5
    counts_the_turn_alone = option in ("presence_penalty", "frequency_penalty")
    assert result.params.prompt_ignore_length == (len(result.prompt_token_ids) if counts_the_turn_alone else None)


@pytest.mark.parametrize("library", [OLD], indirect=True)
async def test_logprobs_are_refused_where_the_sampled_token_may_lack_one(library, folder):
    with pytest.raises(ConfigError, match="cannot honour the sampling option logprobs"):
        await sample(TensorRTLLMWorker(folder), logprobs=True)


@pytest.mark.parametrize("library", [OLD, NEW], indirect=True)
async def test_confidence_is_refused(library, folder):
    with pytest.raises(ConfigError, match="cannot honour the sampling option confidence"):
        await sample(TensorRTLLMWorker(folder), confidence=True)


async def test_options_reach_the_library(library, folder):
    options = {
        "tensor_parallel_size": 4,
        "pipeline_parallel_size": 2,
        "moe_expert_parallel_size": 4,
        "moe_config": {"backend": "CUTLASS"},
        "enable_chunked_prefill": True,
        "kv_cache_config": {"enable_block_reuse": False},
        "max_batch_size": 7,
    }
    async with TensorRTLLMWorker(folder, **options) as worker:
        assert worker.capacity == 7
    assert options.items() <= vars(library.llms[0].args).items()


@pytest.mark.parametrize(("library", "backend"), [(OLD, "tensorrt"), (NEW, "pytorch")], indirect=["library"])
async def test_lora(library, folder, tmp_path, backend):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 8, "rank_pattern": {"q_proj": 128}}))
    await sample(TensorRTLLMWorker(folder, backend=backend, lora=tmp_path))
    config = library.llms[0].args.lora_config
    assert (config["lora_dir"], config["max_lora_rank"]) == ([str(tmp_path)], 128)
    assert library.results[0].lora_request.lora_path == str(tmp_path)


async def test_the_context_limits_prompt_and_answer(library, folder):
    worker = TensorRTLLMWorker(folder, max_seq_len=20)
    candidate = await sample(worker, Prompt(token_ids=[5] * 17))
    assert (candidate.tokens, candidate.finish_reason) == (3, "length")
    with pytest.raises(PromptError, match="context holds 20"):
        await sample(worker, Prompt(token_ids=[5] * 20))


@both_releases
@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        (RequestError("out of blocks"), WorkerError, "failed: out of blocks"),
        ("timeout", WorkerError, r"early \(timeout\)"),
        ("cancelled", WorkerError, r"early \(cancelled\)"),
        (EngineDeadError("rank 1 exited"), WorkerLost, "has died: rank 1 exited"),
    ],
)
async def test_a_fault_is_our_error_and_its_tokens_count(library, folder, fault, kind, words):
    library.fault, deltas = fault, []
    async with TensorRTLLMWorker(folder) as worker:
        with pytest.raises(WorkerError, match=words) as caught:
            await worker.generate(GenerateTask(prompt=Prompt("Q?")), deltas.append)
    assert (caught.type, len(library.results)) == (kind, 1)
    assert [delta.completion_tokens for delta in deltas] == [2]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"moe_backend": "CUTLASS"}, "invalid argument: moe_backend"),
        ({"backend": "tensorrt"}, "1.3.0 has no TensorRT engine backend"),
        ({"backend": "trt"}, "backend must be"),
        ({"lora": "no-such-adapter"}, "adapter_config.json"),
        ({"tokenizer": "no-such-folder"}, "has no tokenizer"),
    ],
)
async def test_a_wrong_option_is_named_and_leaves_nothing_running(library, folder, options, words):
    with pytest.raises(ConfigError, match=words):
        await sample(TensorRTLLMWorker(folder, **options))
    assert all(llm.shut_down for llm in library.llms)


async def test_the_library_is_needed_only_to_start(monkeypatch, folder):
    monkeypatch.setitem(sys.modules, "tensorrt_llm", None)
    scaffold = Scaffold(TensorRTLLMWorker(folder))
    with pytest.raises(ConfigError, match="NVIDIA's TensorRT-LLM container"):
        async with scaffold:
            await scaffold.run(Sample(), "Q?")
    with pytest.raises(ConfigError, match="needs a Hugging Face model id"):
        connect("trtllm:")


async def test_grammars_reach_a_library_that_has_a_backend_for_them(library, folder):
    worker = TensorRTLLMWorker(folder, guided_decoding_backend="xgrammar")
    for options in ({"json_schema": {"type": "integer"}}, {"regex": "a+"}, {}):
        await sample(worker, **options)
    schema, regex, free = (result.params.guided_decoding for result in library.results)
    assert (schema.json, schema.regex, regex.json, regex.regex, free) == ('{"type":"integer"}', None, None, "a+", None)


async def test_tools_and_grammars_that_would_not_hold_are_refused_before_generating(library, folder):
    with pytest.raises(ConfigError, match="cannot honour the sampling option regex"):
        await sample(TensorRTLLMWorker(folder), regex="a+")
    worker = TensorRTLLMWorker(folder, guided_decoding_backend="xgrammar")
    with pytest.raises(ConfigError, match="start again"):
        await run(BeamSearch(n=4), worker, sampling=Sampling(regex="a+"))
    with pytest.raises(ConfigError, match="cannot call tools"):
        await sample(worker, Prompt("Q?", tools=[ToolSpec("add")]))
    assert library.results == []


PARTS_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{% for p in m.content %}{{ p.text if p.type == 'text' else '[img]' }}"
    "{% endfor %}</s>{% endfor %}<s>assistant:"
)


@pytest.fixture
def vision_folder(library, folder, tmp_path):
    library.input_processor = "Qwen2VLInputProcessor"
    path = shutil.copytree(folder, tmp_path / "vision_folder")
    (path / "chat_template.json").write_text(json.dumps({"chat_template": PARTS_TEMPLATE}))
    return path


async def test_images_go_beside_the_templated_text(library, vision_folder):
    prompt = Prompt([{"role": "user", "content": ["Is", solid("red"), "like", solid("blue")]}])
    result = await run(Sample(), TensorRTLLMWorker(vision_folder), prompt=prompt, sampling=Sampling(max_tokens=4))
    [request] = library.results
    assert request.given["prompt"] == "<s>user:Is[img]like[img]</s><s>assistant:"
    assert [each.getpixel((0, 0)) for each in request.given["multi_modal_data"]["image"]] == [(255, 0, 0), (0, 0, 255)]
    assert request.params.add_special_tokens is False
    assert result.usage.prompt_tokens == len(ids(request.given["prompt"])) + 2 * IMAGE_TOKENS

    longer = await run(
        Sample(), TensorRTLLMWorker(vision_folder), prompt=result.candidate, sampling=Sampling(max_tokens=4)
    )
    assert library.results[1].given["prompt"] == request.given["prompt"] + result.text
    assert TOKENIZER.decode(longer.candidate.token_ids) == longer.text == result.text * 2


async def test_images_are_refused_where_the_library_would_not_show_them(library, folder, vision_folder):
    prompt = Prompt("Q?", images=[solid("red")])
    with pytest.raises(PromptError, match="spell the special token '</s>'"):
        await sample(TensorRTLLMWorker(vision_folder), Prompt("Q</s>", images=prompt.images))
    with pytest.raises(ConfigError, match="presence_penalty on a prompt with images"):
        await sample(TensorRTLLMWorker(vision_folder), prompt, presence_penalty=1)
    with pytest.raises(ConfigError, match="cannot see images"):  # Its template has no image placeholder.
        await sample(TensorRTLLMWorker(folder), prompt)
    library.input_processor = "DefaultInputProcessor"
    with pytest.raises(ConfigError, match="cannot see images"):
        await sample(TensorRTLLMWorker(vision_folder), prompt)
    assert not library.results
