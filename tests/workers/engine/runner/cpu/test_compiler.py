"""Building and caching the C kernels, and what happens when that fails."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from scaffolding.workers.engine.runner.cpu import compiler
from scaffolding.workers.engine.runner.cpu.runner import CpuRunner
from scaffolding.workers.engine.runner.cpu.self_check import checked_kernels
from scaffolding.workers.engine.runner.reference.runner import ReferenceRunner

from tests.support.models import assert_matches, complete, random_ids


@pytest.fixture
def cache(kernels, tmp_path, monkeypatch):
    """An empty cache, in a process that has not loaded the kernels yet."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("CC", raising=False)
    checked_kernels.cache_clear()
    yield tmp_path / "cache" / "scaffolding" / "kernels"
    checked_kernels.cache_clear()


@pytest.fixture
def source(cache, tmp_path, monkeypatch):
    """One small file in place of the kernels, since it compiles at once."""
    file = tmp_path / "answer.c"
    file.write_text("int answer(void) { return 42; }")
    monkeypatch.setattr(compiler, "_SOURCES", tmp_path)
    return file


@pytest.fixture
def builds(monkeypatch):
    seen, build = [], compiler._build
    monkeypatch.setattr(compiler, "_build", lambda *arguments: seen.append(arguments) or build(*arguments))
    return seen


def answer():
    return compiler.load_library().answer()


def test_it_is_built_once_for_each_source_and_compiler(source, cache, builds, monkeypatch):
    assert (answer(), answer(), len(builds)) == (42, 42, 1)
    source.write_text("int answer(void) { return 43; }")
    assert (answer(), len(builds)) == (43, 2)
    monkeypatch.setenv("CC", "gcc -g")
    assert (answer(), len(builds), len(list(cache.iterdir()))) == (43, 3, 3)


def test_one_command_on_two_processors_makes_two_files(source, tmp_path, monkeypatch):
    wrapper = tmp_path / "cc.sh"
    wrapper.write_text('exec gcc -DFEATURE="$FEATURE" "$@"')
    source.write_text("int answer(void) { return FEATURE; }")
    monkeypatch.setenv("CC", f"sh {wrapper}")
    for feature in 1, 2:
        monkeypatch.setenv("FEATURE", str(feature))
        assert answer() == feature


def test_builds_that_race_leave_one_whole_file(source, cache):
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda _: answer(), range(6))) == [42] * 6
    assert [file.suffix for file in cache.iterdir()] == [".so"]
    assert answer() == 42


def test_a_damaged_file_is_replaced(source, cache, builds):
    answer()
    (file,) = cache.iterdir()
    file.unlink()
    file.write_text("not a library")
    assert (answer(), answer(), len(builds)) == (42, 42, 2)


@pytest.mark.parametrize("which", ["file", "folder", "parent"])
def test_nothing_is_loaded_from_where_others_can_write(which, source, cache, builds):
    answer()
    {"file": next(cache.iterdir()), "folder": cache, "parent": cache.parent}[which].chmod(0o777)
    assert (answer(), len(builds)) == (42, 2)


def test_it_works_without_a_cache(source, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(source))  # a file, so no folder can be made in it
    assert answer() == 42


async def assert_runs_on(kind, worker, model):
    prompt = random_ids(20, 1)
    async with worker:
        assert type(worker.engine.runner) is kind
        result = await complete(worker, [prompt], max_tokens=3)
    assert_matches(model, prompt, result.candidates[0], greedy=False, tolerance=0.05)


async def test_the_kernels_are_the_default(kernels, make_worker, small, caplog):
    await assert_runs_on(CpuRunner, make_worker(device="cpu"), small[1])
    assert "plain torch" not in caplog.text


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("PATH", os.devnull, "there is no C compiler"),
        ("CC", "no-such-compiler", "No such file or directory: 'no-such-compiler'"),
        ("CC", "gcc --no-such-flag", "--no-such-flag"),
        ("CC", "'gcc", "No closing quotation"),
    ],
)
async def test_without_a_working_compiler(variable, value, reason, cache, make_worker, small, monkeypatch, caplog):
    monkeypatch.setenv(variable, value)
    await assert_runs_on(ReferenceRunner, make_worker(device="cpu"), small[1])
    assert reason in caplog.text


@pytest.mark.slow
async def test_a_kernel_that_computes_wrongly_is_not_used(cache, make_worker, small, tmp_path, monkeypatch, caplog):
    copy = shutil.copytree(compiler._SOURCES, tmp_path / "sources")
    (copy / "attention.c").write_text((copy / "attention.c").read_text().replace("start + key >", "start + key >="))
    monkeypatch.setattr(compiler, "_SOURCES", copy)
    await assert_runs_on(ReferenceRunner, make_worker(device="cpu"), small[1])
    assert "kernel for attention gave a wrong result" in caplog.text


async def test_float16_runs_on_plain_torch(kernels, make_worker, small, caplog):
    await assert_runs_on(ReferenceRunner, make_worker(device="cpu", dtype="float16"), small[1])
    assert "the CPU kernels lack torch.float16" in caplog.text
