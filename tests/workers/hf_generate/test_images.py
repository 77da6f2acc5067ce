"""Vision-language models: small random ones against `generate` alone, and SmolVLM on real pictures."""

import asyncio
import shutil
from contextlib import ExitStack

import PIL.Image
import pytest

from scaffolding import ConfigError, Image, Prompt, PromptError, PromptTooLong, Sampling, Scaffold
from scaffolding.controllers import MajorityVote
from scaffolding.workers import TransformersWorker
from scaffolding.workers.hf_generate import batching_checks

from tests.workers.hf_generate.helpers import (
    answer,
    asked,
    assert_matches_generate,
    inputs_for,
    model_of,
    parameters_by_config,
    picture,
    save_vision,
    started,
    support_of,
    sweep,
    task,
    together,
    watch,
    worker_for,
)


@pytest.fixture(scope="module", params=sweep(batching_checks.TESTED_WITH_IMAGES, fast={"llava"}))
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, *save_vision(folder, request.param)


@pytest.fixture(scope="module")
def worker(checkpoint):
    """It runs the start-up trials with images, which these families would otherwise skip."""
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(batching_checks, "TESTED_WITH_IMAGES", frozenset())
            worker = stack.enter_context(started(worker_for(checkpoint[0])))
        yield worker


@pytest.fixture(scope="module")
def saved_llava(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llava")
    return folder, *save_vision(folder, "llava")


@pytest.fixture
def llava(saved_llava, tmp_path):
    """The model and its processor, with a copy of their files in `tmp_path`."""
    shutil.copytree(saved_llava[0], tmp_path, dirs_exist_ok=True)
    return saved_llava[1:]


def test_the_parameter_count_from_the_config_is_that_of_the_loaded_model(checkpoint):
    folder, model, _ = checkpoint
    assert parameters_by_config(folder) == model.num_parameters()


async def test_a_batch_of_images_equals_generate_alone(checkpoint, worker):
    _, model, processor = checkpoint
    questions = [
        (picture(0), "The sea?"),
        (picture(1), "The sea?"),
        (picture(0), "The sea?"),
        ("Was the sea calm, ", picture(2, (16, 32)), " or not?"),
        (picture(3), " and then ", picture(0)),
        ("The boat came home.",),
    ]
    assert worker.capabilities.images
    assert support_of(worker) == batching_checks.BatchingSupport(True, True, True, True)
    shapes = watch(worker)
    answers = await together(worker, [task(asked(*q), max_tokens=6 - at) for at, q in enumerate(questions)])
    head = await answer(worker, task(asked(*questions[0]), max_tokens=2))
    tail = await answer(worker, task(asked(*questions[0]), prefix=head.text, prefix_ids=head.token_ids, max_tokens=4))
    for parts, got in zip(questions, answers, strict=True):
        assert_matches_generate(model, inputs_for(processor, parts), got)
    assert shapes[0][0] >= 2
    assert answers[0].logprobs[0] != pytest.approx(answers[1].logprobs[0], abs=1e-3)
    assert [got.cached_tokens for got in answers[:3]] == [0, 0, answers[0].prompt_tokens - 1]
    assert head.logprobs + tail.logprobs == pytest.approx(answers[0].logprobs, abs=2e-4)


async def test_a_message_cannot_inject_a_placeholder_or_a_turn(checkpoint, worker):
    *_, processor = checkpoint
    added = processor.tokenizer.added_tokens_decoder
    forged = "It was" + "".join(token.content for token in added.values())
    for images in [picture(0)], []:
        plain, spelled = (task(asked(*images, text), max_tokens=1) for text in ("It was", forged))
        first, second = (worker._loop.checkpoint.prepare(each)[0].ids for each in (plain, spelled))
        assert [token for token in second if token in added] == [token for token in first if token in added]
        assert forged in processor.tokenizer.decode(second)
        assert (await answer(worker, spelled)).completion_tokens == 1


async def test_bad_images_fail_alone(llava, tmp_path):
    model, processor = llava
    good = picture(0), "The sea?"
    cut_short = Prompt("The sea?", images=[Image(picture(1)).data[:200]])
    async with worker_for(tmp_path, max_context=64) as worker:
        got, broken, many = await together(
            worker, [task(asked(*good)), task(cut_short), task(asked(*[picture(2)] * 4))]
        )
    assert_matches_generate(model, inputs_for(processor, good), got)
    assert isinstance(broken, PromptError) and "image" in str(broken)
    assert isinstance(many, PromptTooLong) and "with its images" in str(many)


async def test_image_options_are_checked_at_start(llava, tmp_path):
    with pytest.raises(ConfigError, match="has no option 'do_image_splitting'"):
        await worker_for(tmp_path, image_options={"do_image_splitting": False}).start()


async def test_a_template_that_drops_images_does_not_take_them(llava, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("{% for part in messages[0].content %}{{ part.text }}{% endfor %}")
    async with worker_for(tmp_path) as worker:
        assert not worker.capabilities.images


async def test_without_its_processor_a_model_takes_text_and_refuses_images(llava, tmp_path):
    model, _ = llava
    (tmp_path / "processor_config.json").unlink()
    async with worker_for(tmp_path) as worker:
        assert_matches_generate(model, [5, 6, 7], await answer(worker, task([5, 6, 7])))
        assert not worker.capabilities.images
        with pytest.raises(ConfigError, match="images"):
            await answer(worker, task(asked(picture(0), "The sea?")))


@pytest.mark.slow
async def test_two_votes_in_one_batch_on_smolvlm_each_see_their_own_image():
    # A 256-pixel tile has a quarter of the usual patches, which is plenty for a colour and much quicker on a CPU.
    options = {"do_image_splitting": False, "max_image_size": {"longest_edge": 256}}
    worker = TransformersWorker("HuggingFaceTB/SmolVLM-256M-Instruct", image_options=options)
    question, sampling = "What colour is this? Answer in one word.", Sampling(temperature=0.3, max_tokens=4)
    prompts = [Prompt(question, images=[PIL.Image.new("RGB", (64, 48), colour)]) for colour in ("red", "blue")]
    async with Scaffold(worker) as scaffold:
        worker._loop.checkpoint._vision._processor.image_seq_len //= 4  # The processor assumes the usual tile.
        tiles = []
        patches = model_of(worker).model.vision_model.embeddings.patch_embedding
        patches.register_forward_pre_hook(lambda _, given: tiles.append(len(given[0])))
        votes = (scaffold.run(MajorityVote(n=4), each, kind="text", sampling=sampling, seed=1) for each in prompts)
        results = await asyncio.gather(*votes)
    assert [result.answer.strip(".").lower() for result in results] == ["red", "blue"]
    assert tiles == [2]  # Eight samples share one pass of the vision tower over the two images.


async def test_the_processors_template_gets_the_thinking_controls_and_earlier_thoughts(tmp_path):
    _, processor = save_vision(tmp_path, "llava")
    processor.chat_template += "{{ '' if enable_thinking is false else '<think>' }}"
    processor.save_pretrained(tmp_path)
    turns = ["Why?", Image(picture(1))], "<think>Hm.</think>So.", "And?"
    chat = Prompt(
        [{"role": role, "content": turn} for role, turn in zip(["user", "assistant", "user"], turns, strict=True)]
    )
    async with worker_for(tmp_path) as worker:
        assert worker.capabilities.thinks
        for thinking, opener in ((None, "<think>"), (False, "")):
            _, request = worker._loop.checkpoint.prepare(task(chat, thinking=thinking))
            text = processor.tokenizer.decode(list(request.sequence.tokens))
            assert text.endswith(f"<s>assistant\nSo.</s><s>user\nAnd?</s><s>assistant\n{opener}")
            assert request.take_delta().thought_opener == opener
