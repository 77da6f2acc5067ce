"""For testing controllers without a model, and workers against the contract that the scheduler relies on."""

from scaffolding.testing.contract import check_worker
from scaffolding.testing.scripted import ScriptedWorker

__all__ = ["ScriptedWorker", "check_worker"]
