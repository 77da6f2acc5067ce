"""Thinking models and large limits on the stand-in for TensorRT-LLM."""

import json

import pytest
from transformers import AutoTokenizer

from scaffolding import Prompt, PromptTooLong, Sampling
from scaffolding.controllers import Sample
from scaffolding.workers import TensorRTLLMWorker

from tests.support.images import solid
from tests.support.reciter import save_reciter
from tests.support.scripts import run
from tests.support.templates import SWITCHED
from tests.support.thoughts import FINAL, STYLES, THOUGHT
from tests.workers.trtllm.standin import NEW, OLD, Library


@pytest.fixture
def library(request, monkeypatch):
    return Library(getattr(request, "param", NEW)).install(monkeypatch)


def turn(folder, text):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return [*tokenizer.encode(text), tokenizer.eos_token_id]


async def sample(worker, prompt="Q?", **sampling):
    return (await run(Sample(), worker, prompt=prompt, sampling=Sampling(**sampling))).candidate


@pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
async def test_each_format_is_read_and_a_grammar_begins_after_it(library, tmp_path, style):
    library.reply, library.guided_reply = turn(style.save(tmp_path), style.text), turn(tmp_path, "[19]")
    async with TensorRTLLMWorker(tmp_path, guided_decoding_backend="xgrammar") as worker:
        whole, cut = await sample(worker), await sample(worker, max_tokens=36)
        assert (whole.text, whole.thought_opener, whole.answer, cut.answer) == (style.text, style.opener, "19", None)
        assert (await sample(worker, stop=";")).final_text == "Nineteen it is;"
        if worker.capabilities.thinks is False:  # Nothing shows that Kimi thinks, so its grammar begins at once.
            return
        guided = await sample(worker, json_schema={"type": "array"}, logprobs=True)
    assert (guided.thought, guided.final_text, guided.text) == (THOUGHT, "[19]", style.text.replace(FINAL, "[19]"))
    assert list(guided.token_ids) == turn(tmp_path, guided.text) and len(guided.logprobs) == guided.tokens
    free, constrained = library.results[-2:]
    assert free.aborted and free.params.guided_decoding is None
    assert constrained.prompt_token_ids == free.prompt_token_ids + turn(tmp_path, style.text.replace(FINAL, ""))[:-1]


@pytest.mark.parametrize("reply", ["[1, 2]", "Sure.", ""])
async def test_a_model_that_skips_its_thought_gets_the_grammar_from_the_start(library, tmp_path, reply):
    library.reply, library.guided_reply = turn(STYLES["mistral"].save(tmp_path), reply), turn(tmp_path, "[19]")
    guided = await sample(TensorRTLLMWorker(tmp_path, guided_decoding_backend="xgrammar"), regex=r"\[\d+\]")
    assert (guided.text, guided.tokens) == ("[19]", 5)


async def test_controls_and_defaults_reach_the_library(library, tmp_path):
    library.reply = turn(save_reciter(tmp_path, "4", template=SWITCHED, generation={"temperature": 0.6}), "4")
    await sample(TensorRTLLMWorker(tmp_path), thinking=False)
    (result,) = library.results
    assert AutoTokenizer.from_pretrained(tmp_path).decode(result.prompt_token_ids).endswith("</think>\n\n")
    assert (result.params.temperature, result.params.top_p, result.params.top_k) == (0.6, 1.0, 0)


@pytest.mark.parametrize(
    ("options", "cache", "rounds", "tokens"),
    [
        ({}, None, [1024, 1024, 2048, 32_768 - 4096], 5001),
        ({"max_num_tokens": 2000}, None, [1024, 32_768 - 1024], 5001),
        ({"max_num_tokens": 2000, "enable_chunked_prefill": True}, None, [1024, 1024, 2048, 4096], 5001),
        ({}, 1500, [1024, 475], 1499),
        ({}, 1025, [1024], 1024),
    ],
)
async def test_a_large_limit_reserves_only_what_a_sample_grows_into(library, tmp_path, options, cache, rounds, tokens):
    text = "".join(f"{count:04} " for count in range(1000))
    library.reply = turn(save_reciter(tmp_path, "4", template=SWITCHED, context=65_536), text)
    library.continues, library.kv_cache_tokens, library.burst = True, cache, 100
    result = await run(Sample(), TensorRTLLMWorker(tmp_path, **options), prompt=Prompt(token_ids=[5]))
    assert [each.params.max_tokens for each in library.results] == rounds
    assert library.results[0].reserved == 1 + 1024
    assert len({each.params.seed for each in library.results}) == len(rounds)
    assert (result.text, result.candidate.finish_reason) == (text[:tokens], "length" if cache else "end")
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (1, tokens)


async def test_a_long_thought_before_a_grammar_names_the_option_that_it_needs(library, tmp_path):
    style = STYLES["model-opened"]
    library.reply = turn(style.save(tmp_path), style.text)
    with pytest.raises(PromptTooLong, match="enable_chunked_prefill=True"):
        await sample(TensorRTLLMWorker(tmp_path, guided_decoding_backend="xgrammar", max_num_tokens=40), regex="a")


@pytest.mark.parametrize("library", [OLD], indirect=True)
async def test_the_limit_fits_the_length_that_an_engine_was_built_for(library, tmp_path):
    library.reply = turn(save_reciter(tmp_path, "4"), "4")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"build_config": {"max_seq_len": 2048}}))
    assert (await sample(TensorRTLLMWorker(tmp_path, backend="tensorrt"))).text == "4"
    assert library.results[0].reserved == 2048


async def test_a_thought_about_images_is_switched_and_continued(library, tmp_path):
    library.input_processor = "Qwen3VLInputProcessor"
    template = (
        "{% for m in messages %}{% for p in m.content %}{{ p.text if p.type == 'text' else '[img]' }}{% endfor %}"
        "{% endfor %}{{ '' if enable_thinking is false else '<think>' }}"
    )
    style = STYLES["special-tokens"]._replace(template=template)
    library.reply, prompt = turn(style.save(tmp_path), style.text), Prompt("Q?", images=[solid("red")])
    async with TensorRTLLMWorker(tmp_path) as worker:
        whole = await sample(worker, prompt)
        await sample(worker, whole)
        await sample(worker, prompt, thinking=False)
    assert (whole.thought, whole.thought_opener) == (THOUGHT, "<think>")
    sent = [result.given["prompt"] for result in library.results]
    assert sent == ["[img]Q?<think>", f"[img]Q?<think>{style.text}", "[img]Q?"]
