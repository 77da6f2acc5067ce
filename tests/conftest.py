import importlib.util
import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support import triton_interpreter

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import
    if importlib.util.find_spec("triton"):
        triton_interpreter.speed_up()

# A shell's background job ignores Ctrl-C, and so would the programs that the tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def threads_for_the_kernels(request):
    """`make test` gives torch one thread, with which the C kernels would never divide their work."""
    callspec, before = getattr(request.node, "callspec", None), torch.get_num_threads()
    compiled = "kernels" in request.fixturenames or (callspec and callspec.params.get("runner") == "cpu")
    if compiled and before == 1:
        torch.set_num_threads(2)
        request.addfinalizer(lambda: torch.set_num_threads(before))


@pytest.fixture
def steps(monkeypatch):
    """Every step that is launched."""
    from scaffolding.workers.engine.runner.base import ModelRunner

    seen, launch = [], ModelRunner.launch
    monkeypatch.setattr(ModelRunner, "launch", lambda self, step, *more: seen.append(step) or launch(self, step, *more))
    return seen


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A small Llama with random weights, as its folder and transformers' model."""
    from tests.support.models import save_random, small_config

    folder = tmp_path_factory.mktemp("small")
    return folder, save_random(folder, small_config())


@pytest.fixture
def make_worker(small):
    """Makes a `TorchWorker` with small limits, by default for the `small` model."""
    from scaffolding.workers import TorchWorker

    def make(folder=small[0], **options):
        defaults = {"dtype": torch.float32, "max_batch": 16, "prefill_tokens": 128, "cache_tokens": 4096}
        return TorchWorker(folder, **defaults | options)

    return make
