"""Keeps an evaluation on the sampling defaults that it began with, which a release or a checkpoint may change."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from scaffolding.apps import options
from scaffolding.errors import ConfigError
from scaffolding.types.sampling import PLAIN_MAX_TOKENS, THINKING_MAX_TOKENS, Sampling
from scaffolding.worker import Worker
from scaffolding.workers.replay.worker import ReplayWorker

Values: TypeAlias = dict[str, int | float]  # by the name of a sampling option
Defaults: TypeAlias = dict[str, Values]  # by role; what a role leaves to its server is absent

_NEUTRAL = {"min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
# Folders that store no defaults ran under these, whatever a checkpoint said.
UNSTORED: Values = {"max_tokens": 1024, "temperature": 0.8, "top_p": 1.0, "top_k": 0, **_NEUTRAL}
UNSTORED_JUDGE_TOKENS = 1024
OPTIONS = tuple(UNSTORED)


def in_force(pools: Mapping[str, Sequence[Worker]]) -> Defaults:
    """Return the defaults of each role's workers, which must have started."""
    return {role: _shared([_of_worker(worker) for worker in pool]) for role, pool in pools.items()}


def implied(stored: Defaults | None, flags: Mapping[str, Any]) -> Values:
    """Return the values that a folder's `flags` could as well have given: typing one of them changes nothing."""
    if stored is None:
        values = dict(UNSTORED)
        specs = [*flags.get("worker", ()), *(role.partition("=")[2] for role in flags.get("role", ()))]
        limit_matters = any(spec.lower().startswith("replay:") for spec in specs)  # It cuts samples only if given.
    else:
        values = _shared(list(stored.values()))
        limit_matters = "budget_tokens" in flags  # Samples share a budget only if it is not given.
    return {name: value for name, value in values.items() if not (limit_matters and name == "max_tokens")}


def to_restore(stored: Defaults | None, pools: Mapping[str, Sequence[Worker]], sampling: Sampling) -> Values:
    """Return the options that a run must now set, besides those of `sampling`, to go on as it began."""
    unset = [name for name in OPTIONS if name not in sampling.model_fields_set]
    if stored is None:
        sent = {name for pool in pools.values() for worker in pool for name in _once_sent_to(worker)}
        return {name: UNSTORED[name] for name in unset if name in sent}
    now = in_force({role: pool for role, pool in pools.items() if role in stored})
    common, restored = _shared([stored[role] for role in now]), {}
    for name in unset:
        for role, values in now.items():
            if name in stored[role] and values.get(name) != stored[role][name]:
                if name not in common:  # A run's options hold for all of its roles.
                    raise ConfigError(
                        f"The default {options.flag(name)} of the {role} was {stored[role][name]} when this evaluation "
                        "began, and has changed. Restore it to resume, or give another --out."
                    )
                restored[name] = common[name]
    return restored


def exempt_replays(pools: Mapping[str, Sequence[Worker]], restored: Values) -> None:
    """A default limit never cut a replay's samples, so a restored one must not."""
    for pool in pools.values():
        for worker in pool:
            if isinstance(worker, ReplayWorker) and "max_tokens" in restored:
                worker._default_limit = int(restored["max_tokens"])


def described(values: Values) -> str:
    """Write values as flags, but for a min-p or a penalty that does nothing."""
    told = {name: value for name, value in values.items() if value != _NEUTRAL.get(name)}
    return " ".join(f"{options.flag(name)} {value}" for name, value in told.items())


def _once_sent_to(worker: Worker) -> Sequence[str]:
    """Return which of `UNSTORED` a worker got. For the rest, a server's own defaults held."""
    if worker.name.endswith(("(generic)", "(openai)")) or isinstance(worker, ReplayWorker):
        return "max_tokens", "temperature"
    if worker.name.endswith("(ollama)"):
        return "max_tokens", "temperature", "top_p", "presence_penalty", "frequency_penalty"
    return OPTIONS


def _of_worker(worker: Worker) -> Values:
    if isinstance(worker, ReplayWorker):
        return {}
    able = worker.capabilities
    if not able.defaults.model_fields_set and not type(worker).__module__.startswith("scaffolding.workers."):
        return Sampling().model_dump(include=set(OPTIONS))  # A user's worker reads what `Sampling` falls back on.
    limit = PLAIN_MAX_TOKENS if able.thinks is False else THINKING_MAX_TOKENS
    return {"max_tokens": limit} | able.defaults.model_dump(include=set(OPTIONS), exclude_unset=True)


def _shared(several: Sequence[Values]) -> Values:
    first, *others = several or [{}]
    return {name: value for name, value in first.items() if all(other.get(name) == value for other in others)}
