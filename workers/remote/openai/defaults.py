"""Leaves unset sampling options to the server, unless its samples would then be identical."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from scaffolding.types.prompt import Prompt
from scaffolding.types.sampling import Sampling
from scaffolding.types.tasks import GenerateTask
from scaffolding.workers.common.sampling_defaults import is_greedy

SERVER_DEFAULTS = frozenset({"temperature", "top_p", "top_k"})
OUR_DEFAULTS: Mapping[str, Any] = Sampling().model_dump(include=set(SERVER_DEFAULTS))

_MIN_CHARACTERS = 200  # Shorter samples are often identical at any temperature.
_MAX_PROMPTS = 256


def corrections(stated: Mapping[str, Any]) -> Mapping[str, Any]:
    """What to send for unset options to a server that states its defaults."""
    return OUR_DEFAULTS if is_greedy(dict(stated)) else {}


class GreedyDetector:
    """Finds out from its samples whether a server that does not state its defaults decodes greedily."""

    def __init__(self, probe: Callable[[], Awaitable[bool]] | None) -> None:
        """`probe` settles it once two samples are alike. Without one, they must be long and identical."""
        self.is_greedy: bool | None = None
        self._probe, self._probing = probe, asyncio.Lock()
        self._first: dict[tuple[Prompt, Sampling], tuple[int, str]] = {}  # The seed and text of each first sample.

    async def is_repeat(self, task: GenerateTask, text: str) -> bool:
        """Note a sample that was drawn by the server's defaults. Return whether it only repeats a sibling."""
        sampling = task.sampling
        if self.is_greedy is False or task.prefix or "temperature" in sampling.model_fields_set or sampling.top_k == 1:
            return False
        if len(self._first) >= _MAX_PROMPTS:
            del self._first[next(iter(self._first))]
        seed, first = self._first.setdefault((task.prompt, sampling), (task.seed, text))
        if seed == task.seed:
            return False
        # Only the start counts, since rounding that depends on the batch makes long greedy samples differ too.
        alike = text[:_MIN_CHARACTERS] == first[:_MIN_CHARACTERS]
        async with self._probing:
            if self.is_greedy is not None:
                return self.is_greedy
            if not alike:
                self.is_greedy = False
            elif self._probe:
                self.is_greedy = await self._probe()
            elif text == first and len(text) >= _MIN_CHARACTERS:
                self.is_greedy = True
        return bool(self.is_greedy)
