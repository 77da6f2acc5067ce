"""`connect` on a vision-language model of which the engine runs only the text."""

import asyncio
import re
import shutil
import weakref

import pytest
import torch
from tokenizers import processors

from scaffolding import ConfigError, Image, Prompt, PromptError, PromptTooLong, WorkerLost
from scaffolding.workers import TransformersWorker, connect
from scaffolding.workers.engine import client
from scaffolding.workers.hf_generate import worker as transformers_worker

from tests.support import need_module
from tests.support.models import edit_weights
from tests.workers.hf_generate.helpers import (
    answer,
    asked,
    assert_matches_generate,
    inputs_for,
    model_of,
    picture,
    save_vision,
    task,
    together,
)

PICTURED, TEXT = (picture(0), "The sea?"), ("The boat came home.",)


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    """As the real LLaVA's, its template leaves the BOS token to the tokenizer."""
    folder = tmp_path_factory.mktemp("llava")
    model, processor = save_vision(folder, "llava")
    processor.chat_template = processor.chat_template.replace("<s>", "")
    with_bos = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    processor.tokenizer.backend_tokenizer.post_processor = with_bos
    processor.save_pretrained(folder)
    assert inputs_for(processor, TEXT)["input_ids"][0, 0] == 0
    return folder, model, processor


@pytest.fixture
def loads(monkeypatch):
    """The backends that are loaded, in order. A name also says if an earlier one's tensors were still in memory."""
    names, tensors = [], []

    def watch(module, attribute, name, tensors_of):
        load = getattr(module, attribute)

        def watched(*given):
            freed = all(each() is None for each in tensors)
            loaded = load(*given)
            names.append(name if freed else f"{name}, beside an earlier copy")
            tensors.extend(map(weakref.ref, tensors_of(loaded.runner)))
            return loaded

        monkeypatch.setattr(module, attribute, watched)

    watch(client, "load", "engine", lambda runner: [runner.model.embedding, runner.kv_cache.table])
    watch(transformers_worker, "LoadedCheckpoint", "transformers", lambda runner: runner.model.parameters())
    return names


def connected(folder, **options):
    return connect(str(folder), **{"dtype": "float32", "max_batch": 4, "max_context": 256} | options)


async def test_one_copy_serves_text_then_images_then_a_grammar(llava, loads, monkeypatch):
    need_module("llguidance")
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # its float32 convolutions round to TF32
    folder, model, processor = llava
    async with connected(folder) as worker:
        assert worker.capabilities.images and worker.capabilities.tools
        questions = TEXT, PICTURED, TEXT, PICTURED
        [first, kept] = await together(worker, [task(asked(*TEXT)), task([5] * 300)])
        assert isinstance(kept, PromptTooLong) and loads == ["engine"]
        answers = await together(worker, [task(asked(*parts)) for parts in questions])
        answers.append(await answer(worker, task(asked(*TEXT))))
        for parts, got in zip((TEXT, *questions, TEXT), (first, *answers), strict=True):
            assert_matches_generate(model, inputs_for(processor, parts), got, tolerance=1e-3)
        assert loads == ["engine", "transformers"]
        assert re.fullmatch("[ab]{3}", (await answer(worker, task("So?", regex="[ab]{3}", ignore_eos=False))).text)
        assert loads == ["engine", "transformers", "engine"]


async def test_a_task_that_transformers_would_refuse_leaves_the_engine_loaded(llava, loads):
    async with connected(llava[0]) as worker:
        with pytest.raises(ConfigError, match=r"regex.*images run on transformers"):
            await answer(worker, task(asked(*PICTURED), regex="a", ignore_eos=False))
        with pytest.raises(PromptError, match="image"):
            await answer(worker, task(Prompt("The sea?", images=[Image(picture(1)).data[:200]])))
        assert (await answer(worker, task(asked(*TEXT)))).completion_tokens == 8
    assert loads == ["engine"]


async def test_a_switch_outlives_the_task_that_began_it_but_not_the_worker(llava, loads):
    async def begin_switch(worker):
        call = asyncio.create_task(answer(worker, task(asked(*PICTURED))))
        while not worker._switch:  # noqa: ASYNC110
            await asyncio.sleep(0)
        return call

    async with connected(llava[0]) as worker:
        (await begin_switch(worker)).cancel()
        assert (await answer(worker, task(asked(*PICTURED)))).completion_tokens == 8
        assert loads == ["engine", "transformers"]
    async with worker:
        call = await begin_switch(worker)
    with pytest.raises(WorkerLost):
        await call


async def test_a_switch_that_fails_leaves_text_working(llava, loads, tmp_path):
    shutil.copytree(llava[0], tmp_path, dirs_exist_ok=True)
    edit_weights(tmp_path, lambda tensors: tensors.pop(next(name for name in tensors if "projector" in name)))
    async with connected(tmp_path) as worker:
        with pytest.raises(ConfigError, match="lacks the tensor"):
            await answer(worker, task(asked(*PICTURED)))
        assert (await answer(worker, task(asked(*TEXT)))).completion_tokens == 8
    assert loads == ["engine", "engine"]


async def test_it_starts_on_transformers_with_image_options_or_if_the_engine_refuses(llava, monkeypatch):
    def refuse(args, reservation, reward_head):
        with reservation:
            raise ConfigError("It leaves no room for its cache.")

    assert type(connected(llava[0], image_options={"do_resize": True})) is TransformersWorker
    monkeypatch.setattr(client, "load", refuse)
    async with connected(llava[0]) as worker:
        assert worker.capabilities.images and not worker.capabilities.tools and model_of(worker._transformers)
        assert (await answer(worker, task(asked(*TEXT)))).completion_tokens == 8
    with pytest.raises(ConfigError, match="no room"):
        await connected(llava[0], cache_tokens=64).start()


@pytest.mark.parametrize("family", ["gemma3", "qwen2_vl"])
async def test_a_chat_gets_the_same_answer_on_both_backends(family, loads, tmp_path):
    model, processor = save_vision(tmp_path, family)
    async with connected(tmp_path, device="cpu") as worker:
        for parts in TEXT, PICTURED, TEXT:
            assert_matches_generate(model, inputs_for(processor, parts), await answer(worker, task(asked(*parts))))
    assert loads == ["engine", "transformers"]
