import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import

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
    compiled = "kernels" in request.fixturenames or (callspec and callspec.params.get("runner") == "compiled")
    if compiled and before == 1:
        torch.set_num_threads(2)
        request.addfinalizer(lambda: torch.set_num_threads(before))


@pytest.fixture
def steps(monkeypatch):
    """Every step that is launched."""
    from scaffolding.workers.engine.runner.base import Runner

    seen, launch = [], Runner.launch
    monkeypatch.setattr(Runner, "launch", lambda self, step, *more: seen.append(step) or launch(self, step, *more))
    return seen
