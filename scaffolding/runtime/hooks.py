"""The hook for a worker that must see a run's tasks in launch order, which the scheduler's queues would hide."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from scaffolding.tracing.span import Span
from scaffolding.types.tasks import GenerateTask, ScoreTask


@dataclass(frozen=True)
class RunView:
    """What a hook may know of a run."""

    spans: Sequence[Span]  # the run's own list, which grows
    state: dict[Hashable, Any] = field(default_factory=dict)  # for the hooks' own use; it lasts as long as the run


class LaunchHook:
    """A mixin for workers, which applies when the worker is the first of its role.

    Each method is called once for a task, before any budget or queue sees it, and returns the task to schedule.
    """

    def _launch_generation(self, task: GenerateTask, span: Span, run: RunView) -> GenerateTask:
        return task

    def _launch_score(self, task: ScoreTask, span: Span, run: RunView) -> ScoreTask:
        return task
