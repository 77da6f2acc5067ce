"""The sampling options that a worker uses where a task sets none."""

import logging
from pathlib import Path
from typing import Any

from scaffolding.errors import ConfigError
from scaffolding.types.sampling import PLAIN_MAX_TOKENS, THINKING_MAX_TOKENS, Sampling
from scaffolding.types.tasks import GenerateTask
from scaffolding.workers.common import hub

log = logging.getLogger("scaffolding")

_OURS = Sampling().model_dump(include={"temperature", "top_p", "top_k"})
_NEARLY_ZERO = 0.05  # Checkpoints spell greedy decoding as a temperature of 0.01, or a top_p of 0.001.


def checkpoint_defaults(folder: Path | None, thinks: bool | None) -> Sampling:
    """Temperature, top_p, top_k and max_tokens. The first three are the checkpoint's, unless it decodes greedily."""
    config = hub.generation_config(folder) if folder else {}
    stated = {name: config[name] for name in _OURS if config.get(name) is not None}
    if stated.get("top_k") == -1:  # vLLM's spelling of "every token"
        stated["top_k"] = 0
    limit = {"max_tokens": PLAIN_MAX_TOKENS if thinks is False else THINKING_MAX_TOKENS}
    if config.get("do_sample") is not False and not is_greedy(stated):
        try:
            return Sampling(**_OURS | stated | limit)
        except ConfigError as error:
            log.warning("The sampling options of generation_config.json in %s are not used: %s", folder, error)
    return Sampling(**_OURS | limit)


def is_greedy(stated: dict[str, Any]) -> bool:
    small = (stated.get(name) for name in ("temperature", "top_p"))
    return stated.get("top_k") == 1 or any(isinstance(each, int | float) and each < _NEARLY_ZERO for each in small)


def task_with_defaults(task: GenerateTask, defaults: Sampling) -> GenerateTask:
    """This runs for every task, so it copies values that are known to be valid, where `with_defaults` validates."""
    if not (unset := defaults.model_fields_set - task.sampling.model_fields_set):
        return task
    sampling = task.sampling.model_copy(update={name: getattr(defaults, name) for name in unset})
    return task.model_copy(update={"sampling": sampling})
