"""The identity of local weights: what changes it, what does not, and what it costs."""

import os
import shutil

import pytest
from transformers import AutoModelForSequenceClassification

from scaffolding.workers import ClassifierWorker, JudgeWorker, TransformersWorker
from scaffolding.workers.common import hub, model_files
from scaffolding.workers.common.identity import conflicts
from scaffolding.workers.common.model_files import ModelFiles

from tests.support.models import edit_weights, save_random, small_config


@pytest.fixture
def folder(small, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "digests"))
    monkeypatch.setattr(model_files, "_CACHED_BYTES", 0)
    monkeypatch.setattr(model_files, "_CHUNK_BYTES", 5000)
    monkeypatch.setattr(model_files, "_SETTLED_SECONDS", -1)
    return shutil.copytree(small[0], tmp_path / "model")


def nudge(folder):
    edit_weights(folder, lambda tensors: tensors["model.embed_tokens.weight"][7, 3].add_(0.001))


def test_moving_copying_touching_and_other_files_change_nothing(folder, tmp_path):
    before = ModelFiles(folder).identity()
    moved = folder.rename(tmp_path / "moved")
    (moved / "model.safetensors").touch()
    for name in ("README.md", "optimizer.pt", "generation_config.json"):
        (moved / name).write_text("{}")
    assert set(before) == {"weights", "config", "tokenizer"}
    assert ModelFiles(moved).identity() == ModelFiles(shutil.copytree(moved, tmp_path / "copy")).identity() == before


def test_one_changed_weight_shows_even_under_the_same_size_and_time(folder):
    before, status = ModelFiles(folder).identity(), (file := folder / "model.safetensors").stat()
    with file.open("r+b") as weights:
        weights.seek(status.st_size // 3)
        byte = weights.read(1)[0]
        weights.seek(-1, os.SEEK_CUR)
        weights.write(bytes([byte ^ 1]))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert conflicts(before, ModelFiles(folder).identity()) == ["weights"]


def test_each_shard_and_the_template_count(small, folder):
    (folder / "model.safetensors").unlink()
    small[1].save_pretrained(folder, max_shard_size="100KB")
    before, shards = ModelFiles(folder).identity(), sorted(folder.glob("model-*"))
    assert len(shards) > 1
    shards[-1].write_bytes(shards[-1].read_bytes()[:-1] + b"\x55")
    (folder / "chat_template.jinja").write_text("other")
    assert conflicts(before, ModelFiles(folder).identity()) == ["weights", "tokenizer"]


def test_a_hub_id_that_moved_to_other_weights_shows(folder, tmp_path, monkeypatch):
    revisions = [shutil.copytree(folder, tmp_path / name) for name in "abc"]
    nudge(revisions[2])
    found = []
    for revision in revisions:
        monkeypatch.setattr(hub, "snapshot_download", lambda *_, revision_folder=revision, **__: revision_folder)
        found.append(ModelFiles(hub.fetch("some/model", weights=True)).identity())
    assert found[0] == found[1] != found[2]


async def test_weights_are_read_only_when_asked_and_only_once(folder, make_worker, monkeypatch):
    reads, read = [], model_files._File._chunk_digest
    monkeypatch.setattr(model_files._File, "_chunk_digest", lambda *where: reads.append(where) or read(*where))
    async with make_worker(folder) as worker:
        assert not reads
        first, count = await worker.model_identity(), len(reads)
    assert (ModelFiles(folder).identity(), len(reads)) == (first, count)
    assert count


def test_a_cache_that_cannot_be_written_costs_only_time(folder, monkeypatch):
    before = ModelFiles(folder).identity()
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "config.json"))
    assert ModelFiles(folder).identity() == before


def test_loaded_weights_never_pass_for_those_that_overwrote_them(folder):
    loaded = ModelFiles(folder)
    nudge(folder)
    assert conflicts(loaded.identity(), ModelFiles(folder).identity()) == ["weights"]


async def test_every_local_worker_gives_it(folder, make_worker, tmp_path):
    for worker in make_worker(folder), TransformersWorker(folder), JudgeWorker(make_worker(folder)):
        async with worker:
            assert await worker.model_identity() == ModelFiles(folder).identity()
    save_random(reward := tmp_path / "reward", small_config(num_labels=1), AutoModelForSequenceClassification)
    async with ClassifierWorker(reward) as worker:
        assert await worker.model_identity() == ModelFiles(reward).identity() != ModelFiles(folder).identity()
