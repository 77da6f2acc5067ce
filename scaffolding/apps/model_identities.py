"""The identity of the model in each role of a command, for the stores that must not mix two models."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from scaffolding.apps import user_code
from scaffolding.scaffold import Scaffold
from scaffolding.workers.common.identity import REPLYING_MODEL, Identity, changes, pool_identity

Identities: TypeAlias = dict[str, Identity]  # by role

_LOCAL = re.compile(r"((?:judge:)?(?:transformers:|trtllm:)?)(.*)", re.DOTALL | re.IGNORECASE)


async def of_roles(scaffold: Scaffold) -> Identities:
    return {role: await pool_identity(role, status.workers) for role, status in scaffold.roles.items()}


async def check_pools(scaffold: Scaffold) -> None:
    """Raise if a role's replicas run different models. A role with one worker is not asked, which could take time."""
    for role, status in scaffold.roles.items():
        if len(status.workers) > 1:
            await pool_identity(role, status.workers)


async def with_replies(known: Identities, scaffold: Scaffold, roles: Iterable[str]) -> Identities:
    """Add the model that each role's server has named in its replies. A gateway's alias shows nowhere else."""
    found = dict(known)
    for role in roles:
        worker, *replicas = scaffold.roles[role].workers
        if replicas or "served model" not in known.get(role, {}):
            continue
        if name := (await worker.model_identity()).get(REPLYING_MODEL):
            found[role] = known[role] | {REPLYING_MODEL: name}
    return found


def or_names(identities: Identities, scaffold: Scaffold, flags: Mapping[str, Any]) -> Identities:
    """Where a worker gives no identity, stand in the digest of its code, or else its name."""
    specs, named = specs_by_role(flags), {}
    for role, identity in identities.items():
        if identity:
            named[role] = identity
        elif code := [spec for spec in specs.get(role, ()) if "://" not in spec and user_code.names_a_file(spec)]:
            file, _, name = re.sub("(?i)^(judge:)?(ray:)?", "", code[0]).rpartition(":")
            digest = hashlib.sha256(Path(file).expanduser().read_bytes()).hexdigest()
            named[role] = {"name": name, "code": f"sha256:{digest}"}
        else:
            named[role] = {"name": min(worker.name for worker in scaffold.roles[role].workers)}
    return named


def of_folders(flags: Mapping[str, Any], roles: Identities) -> Identities:
    """Identify those of `roles` whose model is in a local folder, without loading it."""
    found = {}
    for role, specs in specs_by_role(flags).items():
        folders = [split_source(spec)[1] for spec in specs]
        if roles.get(role) and all(Path(folder, "config.json").expanduser().is_file() for folder in folders):
            from scaffolding.workers.common import hub
            from scaffolding.workers.common.model_files import ModelFiles

            found[role] = ModelFiles(hub.fetch(folders[0])).identity()
    return found


def split_source(spec: str) -> tuple[str, str]:
    """Split a spec into how its model is run, and where the model comes from."""
    match = _LOCAL.fullmatch(spec)
    assert match
    return match[1], match[2]


def specs_by_role(flags: Mapping[str, Any]) -> dict[str, list[str]]:
    specs = {"generator": flags.get("worker") or []}
    if reward := flags.get("reward"):
        specs["reward"] = specs["generator"] if reward.lower() == "judge" else [reward]
    for value in flags.get("role") or ():
        role, _, spec = value.partition("=")
        specs.setdefault(role, []).append(spec)
    return specs


def differences(stored: Identities, current: Identities) -> Iterator[str]:
    for role, identity in current.items():
        if found := changes(stored.get(role, {}), identity):
            yield f"the {role} has changed ({'; '.join(found)})"
