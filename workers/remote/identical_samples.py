"""Detects a server that ignores temperature. A vote on such a server counts one greedy answer many times."""

import logging
from dataclasses import dataclass, field

from scaffolding.types.prompt import Prompt
from scaffolding.types.sampling import Sampling
from scaffolding.types.tasks import GenerateTask

log = logging.getLogger("scaffolding")

_MIN_IDENTICAL = 4  # This many identical samples, each with its own seed, cause the warning.
_MAX_GROUPS = 256


@dataclass(slots=True)
class SampleGroup:
    """The samples of one prompt under one set of sampling options."""

    pending: int = 0
    text: str | None = None
    seeds: set[int] = field(default_factory=set)


class IdenticalSampleDetector:
    """Logs one warning if a group's samples are all identical. It stops checking then, or when two samples differ."""

    def __init__(self, worker: str) -> None:
        self._worker = worker
        self._groups: dict[tuple[Prompt, Sampling], SampleGroup] = {}
        self._done = False

    def on_start(self, task: GenerateTask) -> SampleGroup | None:
        """The task's group, to pass to `on_finish`, or None if the task is no evidence.

        Greedy samples and short search steps can be identical on any server.
        """
        sampling = task.sampling
        if self._done or task.stream or task.prefix or sampling.stop:
            return None
        if sampling.temperature == 0 or sampling.top_k == 1:
            return None
        # A grammar may allow only a few texts, and a tool call has no text to compare.
        if sampling.json_schema or sampling.regex or task.prompt.tools:
            return None
        if (group := self._groups.get((task.prompt, sampling))) is None:
            if len(self._groups) >= _MAX_GROUPS:
                del self._groups[next(iter(self._groups))]
            group = self._groups[task.prompt, sampling] = SampleGroup()
        group.pending += 1
        return group

    def on_finish(self, group: SampleGroup, seed: int, text: str | None) -> None:
        """`text` is None for a sample that failed."""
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
                "All %d samples from %s were identical: the model is very sure, or the server ignores temperature.",
                len(group.seeds),
                self._worker,
            )
        if self._done:
            self._groups.clear()
