"""Notices a server that does not sample, which would turn a vote into one opinion counted many times."""

import logging
from dataclasses import dataclass, field

from scaffolding.types.prompt import Prompt
from scaffolding.types.sampling import Sampling
from scaffolding.types.tasks import GenerateTask

log = logging.getLogger("scaffolding")

_ENOUGH = 4  # identical samples, each with its own seed
_REMEMBERED = 256  # prompts


@dataclass(slots=True)
class Siblings:
    pending: int = 0
    text: str | None = None
    seeds: set[int] = field(default_factory=set)


class SamenessWatch:
    """Warns once. It retires after that, or as soon as two samples of one prompt differ."""

    def __init__(self, worker: str) -> None:
        self._worker = worker
        self._prompts: dict[tuple[Prompt, Sampling], Siblings] = {}
        self._retired = False

    def launched(self, task: GenerateTask) -> Siblings | None:
        """None if the task is no evidence: greedy samples and short steps are the same on any server."""
        sampling = task.sampling
        if self._retired or task.stream or task.prefix or sampling.stop:
            return None
        if sampling.temperature == 0 or sampling.top_k == 1:
            return None
        if sampling.json_schema or sampling.regex or task.prompt.tools:  # few texts may fit, and a call has none
            return None
        if (siblings := self._prompts.get((task.prompt, sampling))) is None:
            if len(self._prompts) >= _REMEMBERED:
                del self._prompts[next(iter(self._prompts))]
            siblings = self._prompts[task.prompt, sampling] = Siblings()
        siblings.pending += 1
        return siblings

    def ended(self, siblings: Siblings, seed: int, text: str | None) -> None:
        """`text` is None for a sample that failed."""
        siblings.pending -= 1
        if self._retired:
            return
        if text is not None:
            self._retired = siblings.text not in (None, text)
            siblings.text = text
            siblings.seeds.add(seed)
        if not self._retired and not siblings.pending and len(siblings.seeds) >= _ENOUGH:
            self._retired = True
            log.warning(
                "All %d samples from %s were identical: the model is very sure, or the server ignores temperature.",
                len(siblings.seeds),
                self._worker,
            )
        if self._retired:
            self._prompts.clear()
