"""What a JSON schema says about the type of a value, for the formats that do not write values as JSON."""

from typing import Any
from urllib.parse import unquote

JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
# A schema may refer to itself, or multiply its branches. What lies beyond this many steps counts as any value.
_MAX_STEPS = 1000
_IMPLIED_TYPES = {"properties": "object", "required": "object", "items": "array", "prefixItems": "array"}


def alternatives(schema: object, root: object) -> list[dict[str, Any]]:
    """The branches of `schema`, whose references point into `root`, with nothing left to resolve at their top level.

    Each has at most one `type`, and an `enum` in place of a `const`. One without a type takes any value.
    """
    found: list[dict[str, Any]] = []
    pending: list[tuple[dict[str, Any], list[object]]] = [({}, [schema])]  # a branch, and what it must still take in
    for _ in range(_MAX_STEPS):
        if not pending:
            return found
        branch, parts = pending.pop()
        if not parts:
            found += _by_type(branch)
        elif isinstance(part := parts[0], dict):
            rest = parts[1:] + _listed(part.get("allOf"))
            rest += [_resolve(part["$ref"], root)] if "$ref" in part else []
            choices = _listed(part.get("anyOf") or part.get("oneOf")) or [True]
            branch = _merged(branch, part)
            pending += [(branch, [choice, *rest]) for choice in reversed(choices)]
        elif part is not False:
            pending.append((branch, parts[1:]))
    return [*found, {}]


def member_schema(branch: dict[str, Any], key: str) -> object:
    """The schema of one member of an object."""
    properties = branch.get("properties")
    return properties[key] if isinstance(properties, dict) and key in properties else other_members_schema(branch)


def other_members_schema(branch: dict[str, Any]) -> object:
    """The schema of the members that an object does not list."""
    patterns, others = branch.get("patternProperties"), branch.get("additionalProperties")
    if isinstance(patterns, dict) and patterns:
        return {"anyOf": [*patterns.values(), others or False]}
    return True if others is None else others


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _resolve(reference: object, root: Any) -> object:
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return True
    try:
        for step in reference.split("/")[1:]:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            root = root[int(key) if isinstance(root, list) else key]
    except (LookupError, TypeError, ValueError):
        return True
    return root


def _merged(branch: dict[str, Any], part: dict[str, Any]) -> dict[str, Any]:
    merged = {key: value for key, value in part.items() if key not in ("$ref", "allOf", "anyOf", "oneOf")}
    if isinstance(branch.get("properties"), dict) and isinstance(part.get("properties"), dict):
        ours, theirs = branch["properties"], part["properties"]
        both = {key: {"allOf": [ours[key], theirs[key]]} for key in ours.keys() & theirs.keys()}
        merged["properties"] = ours | theirs | both
    if "required" in part:
        merged["required"] = _listed(branch.get("required")) + _listed(part["required"])
    return branch | merged


def _by_type(branch: dict[str, Any]) -> list[dict[str, Any]]:
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    if isinstance(values, list):
        by_type: dict[str, list[object]] = {}
        for value in values:
            by_type.setdefault(JSON_TYPES[type(value)], []).append(value)
        return [{"type": name, "enum": each} for name, each in by_type.items()]
    named = branch.get("type") or next((name for key, name in _IMPLIED_TYPES.items() if key in branch), None)
    names = [name for name in _listed(named) or [named] if name in JSON_TYPES.values()]
    names += ["null"] if names and branch.get("nullable") is True else []
    return [branch | {"type": name} for name in names] or [{}]
