"""Compares what `Worker.model_identity` returns, so that two models are never taken for one."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from scaffolding.concurrency import gather_or_cancel
from scaffolding.errors import ConfigError
from scaffolding.worker import Worker

Identity: TypeAlias = dict[str, str]  # by part, such as "weights" or "served model"

REPLYING_MODEL = "model in replies"  # This part is known only once a server has replied.


def conflicts(one: Mapping[str, str], other: Mapping[str, str]) -> list[str]:
    """Return the parts that both have, with different values."""
    return [part for part in one if part in other and one[part] != other[part]]


def changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Say how `new` is another model than `old`. An empty identity says nothing, so it differs from none."""
    if old and new and old.keys().isdisjoint(new):
        return [f"{described(old)} became {described(new)}"]
    return [f"{part} {_shown(old[part])} became {_shown(new[part])}" for part in conflicts(old, new)]


def described(identity: Mapping[str, str]) -> str:
    return ", ".join(f"{part} {_shown(value)}" for part, value in identity.items())


async def pool_identity(role: str, workers: Sequence[Worker]) -> Identity:
    """Return the identity that a role's started workers share, or raise if two are seen to run different models."""
    identities = await gather_or_cancel(worker.model_identity() for worker in workers)
    shared: Identity = {}
    for worker, identity in zip(workers, identities, strict=True):
        if not (isinstance(identity, dict) and all(isinstance(each, str) for each in (*identity, *identity.values()))):
            raise ConfigError(f"{worker.name}'s model_identity must return a dict of strings, got {identity!r:.60}")
        if parts := conflicts(shared, identity):
            part = parts[0]
            first = next(each for each, known in zip(workers, identities, strict=True) if part in known)
            raise ConfigError(
                f"The replicas of the {role} run different models: {first.name} has {part} {_shown(shared[part])}, "
                f"and {worker.name} has {_shown(identity[part])}. Serve one model, or give the other its own role."
            )
        shared |= identity
    return shared


def _shown(value: str) -> str:
    return value[:19] if value.startswith("sha256:") else f"{value!r:.200}"
