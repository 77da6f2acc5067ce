"""Notices a backend that does not sample. A vote on such a backend counts one greedy answer many times."""

import logging
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, TypeAlias, TypeVar

from scaffolding.types.prompt import Prompt
from scaffolding.types.sampling import Sampling
from scaffolding.types.tasks import Delta, GenerateTask
from scaffolding.worker import Emit, Worker

log = logging.getLogger("scaffolding")

W = TypeVar("W", bound=Worker)
Generate: TypeAlias = Callable[[W, GenerateTask, Emit], Coroutine[Any, Any, Delta]]

_MIN_IDENTICAL = 4  # This many identical samples, each with its own seed, cause the warning.
_MAX_GROUPS = 256


def notices_identical_samples(advice: str) -> Callable[[Generate[W]], Generate[W]]:
    """Decorate a worker's `generate`, so that it warns once if its samples are identical. `advice` ends the warning."""

    def decorate(generate: Generate[W]) -> Generate[W]:
        @wraps(generate)
        async def watched(self: W, task: GenerateTask, emit: Emit) -> Delta:
            if (detector := vars(self).get("_identical_samples")) is None:
                detector = vars(self)["_identical_samples"] = _Detector(self.name, advice)
            if (group := detector.on_start(task)) is None:
                return await generate(self, task, emit)
            pieces: list[str] = []
            text = None

            def record(delta: Delta) -> None:
                pieces.append(delta.text)
                emit(delta)

            try:
                last = await generate(self, task, record)
                if last.finish_reason != "stop":  # A search's step is short enough to be the same on any backend.
                    text = "".join(pieces) + last.text
                return last
            finally:
                detector.on_finish(group, task.seed, text)

        return watched

    return decorate


@dataclass(slots=True)
class _Group:
    """The samples of one prompt under one set of sampling options."""

    pending: int = 0
    text: str | None = None
    seeds: set[int] = field(default_factory=set)


class _Detector:
    """Logs one warning if a group's samples are all identical. It stops checking then, or when two samples differ."""

    def __init__(self, worker: str, advice: str) -> None:
        self._worker, self._advice = worker, advice
        self._groups: dict[tuple[Prompt, Sampling], _Group] = {}
        self._done = False

    def on_start(self, task: GenerateTask) -> _Group | None:
        """The task's group, to pass to `on_finish`, or None if the task is no evidence."""
        sampling = task.sampling
        if self._done or task.prefix or sampling.temperature == 0 or sampling.top_k == 1:
            return None
        # A grammar may allow only a few texts, and a tool call has no text to compare.
        if sampling.json_schema or sampling.regex or task.prompt.tools:
            return None
        if (group := self._groups.get((task.prompt, sampling))) is None:
            if len(self._groups) >= _MAX_GROUPS:
                del self._groups[next(iter(self._groups))]
            group = self._groups[task.prompt, sampling] = _Group()
        group.pending += 1
        return group

    def on_finish(self, group: _Group, seed: int, text: str | None) -> None:
        """`text` is None for a sample that failed, or that is no evidence."""
        group.pending -= 1
        if self._done:
            return
        if text is not None:
            self._done = group.text not in (None, text)
            group.text = text
            group.seeds.add(seed)
        if not self._done and not group.pending and len(group.seeds) >= _MIN_IDENTICAL:
            self._done = True
            log.warning(
                "All %d samples from %s were identical: the model is very sure, or it is not sampling. %s",
                len(group.seeds),
                self._worker,
                self._advice,
            )
        if self._done:
            self._groups.clear()
