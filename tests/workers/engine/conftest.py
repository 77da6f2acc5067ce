import sys

import pytest
import torch

from scaffolding.workers import TorchWorker
from scaffolding.workers.engine import loader
from scaffolding.workers.engine.runner.cpu.runner import CompiledRunner
from scaffolding.workers.engine.runner.cpu.self_check import checked_kernels
from scaffolding.workers.engine.runner.reference.runner import PortableRunner

from tests.support import need_module, need_program
from tests.support.models import save_random, small_config


@pytest.fixture
def kernels():
    if sys.platform != "linux":
        pytest.skip("the CPU kernels need Linux")
    need_program("gcc")
    return checked_kernels()


@pytest.fixture(params=["portable", "compiled", "triton"])
def runner(request, monkeypatch):
    """Workers in this test use each runner in turn. Without a GPU, Triton's kernels run in its interpreter."""
    kind = PortableRunner
    if request.param == "compiled":
        request.getfixturevalue("kernels")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        kind = CompiledRunner
    if request.param == "triton":
        need_module("triton")
        from scaffolding.workers.engine.runner.cuda.runner import TritonRunner as kind
    monkeypatch.setattr(loader, "_runner_type", lambda *_: kind)
    return request.param


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A random Llama: its folder, and transformers' model."""
    folder = tmp_path_factory.mktemp("small")
    return folder, save_random(folder, small_config())


@pytest.fixture
def make_worker(small):
    def make(folder=small[0], **options):
        defaults = {"dtype": torch.float32, "max_batch": 16, "prefill_tokens": 128, "cache_tokens": 4096}
        return TorchWorker(folder, **defaults | options)

    return make
