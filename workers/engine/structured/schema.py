"""Rewrites a JSON schema into one that llguidance compiles.

The result only steers the model. The runtime checks each finished sample against the original, so what llguidance
cannot express is left out here, and is no reason to refuse the schema.
"""

import re
from collections.abc import Iterator
from typing import Any

# JSON Schema keywords whose value is one subschema, a list of them, or a dict of them.
_ONE_SCHEMA = "items", "additionalItems", "additionalProperties"
_MANY_SCHEMAS = "items", "prefixItems", "anyOf", "oneOf", "allOf"
_NAMED_SCHEMAS = "properties", "patternProperties", "$defs", "definitions"
# Keywords by which an object allows or needs keys that it does not list.
_OPENING = {"additionalProperties", "patternProperties", "minProperties"}
_OF_OBJECTS = {"properties", "required", "const", "enum", *_OPENING}
_MERGING = {"allOf", "if", "dependencies", "dependentRequired", "dependentSchemas"}

_BOUNDS = "minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"
_COUNTS = "minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"
_MAX_EXACT = 2**53  # llguidance holds numbers as doubles.
_UUID = "^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
_BASE64 = "^({0}{{4}})*({0}{{2}}==|{0}{{3}}=)?$"
# Formats that pydantic or Zod write and llguidance lacks, and which free text would seldom fit.
_FORMAT_PATTERNS = {
    **{f"uuid{version}": _UUID.format(version) for version in range(1, 9)},
    "base64": _BASE64.format("[A-Za-z0-9+/]"),
    "base64url": _BASE64.format("[A-Za-z0-9_-]"),
}
_FORMAT_ALIASES = {"ipvanyaddress": "ipv4", "multi-host-uri": "uri", "url": "uri"}
_PATTERN_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\\\]])*+\]?|\(\?<?[=!]|.", re.DOTALL)


def drop_maxima_above(schema: dict[str, Any], limit: int) -> None:
    """Drop the upper bounds on size that would be costly to compile. Generated schemas often give 2**31 - 1."""
    for node in _subschemas(schema):
        for key in "maxItems", "maxProperties":
            if isinstance(count := node.get(key), int | float) and count > limit:
                del node[key]


def loosen(schema: dict[str, Any]) -> None:
    """Translate or drop the keywords that llguidance rejects even when it is `lenient`."""
    for node in _subschemas(schema):
        node.pop("$schema", None)  # llguidance would try to fetch one that it does not know.
        _keys_as_pattern(node)
        if isinstance(name := node.pop("format", None), str):
            node["format"] = _FORMAT_ALIASES.get(name, name)
            if name in _FORMAT_PATTERNS:
                node.setdefault("pattern", _FORMAT_PATTERNS[name])
        for key in _COUNTS:
            if isinstance(count := node.get(key), float) and count.is_integer():
                node[key] = int(count)
        for key in _BOUNDS:
            if isinstance(bound := node.get(key), int | float) and abs(bound) > _MAX_EXACT:
                node[key] = _MAX_EXACT if bound > 0 else -_MAX_EXACT
                if (bound > 0) == key.endswith("aximum"):  # The type's own range, as of an int64, guides nothing.
                    del node[key]
        if "multipleOf" in node and not _compiles({"multipleOf": node["multipleOf"]}):
            del node["multipleOf"]
        if isinstance(pattern := node.get("pattern"), str) and not _compiles({"pattern": pattern}):
            _check_pattern(pattern)
            node["pattern"] = _without_assertions(pattern)
            if not _compiles({"pattern": node["pattern"]}):
                del node["pattern"]
        patterns = node.get("patternProperties")
        if isinstance(patterns, dict) and not _compiles({"patternProperties": dict.fromkeys(patterns, True)}):
            for pattern in patterns:
                _check_pattern(pattern)
            del node["patternProperties"]
            node["additionalProperties"] = {"anyOf": [*patterns.values(), node.get("additionalProperties", True)]}


def has_room(schema: dict[str, Any]) -> bool:
    """Whether any value lies within the schema's own bounds."""
    bounds = {key: schema[key] for key in (*_BOUNDS, *_COUNTS) if key in schema}
    return len(bounds) < 2 or _compiles(bounds | {"type": schema["type"]})


def close_objects(schema: dict[str, Any]) -> None:
    """Set `additionalProperties` to false on objects that list their keys, or a model invents more.

    That only narrows the schema, so the output stays valid. Schemas that combine subschemas are left alone: one part
    may list the keys that another lacks, and under `oneOf` an object may be valid because it fails a branch.
    """
    nodes = list(_subschemas(schema))
    for node in nodes:
        combined = node.keys() & {"$ref", "anyOf", "oneOf"}
        if node.keys() & _MERGING or len(combined) > 1 or (combined and node.keys() & _OF_OBJECTS):
            return
        if "oneOf" in node and "discriminator" not in node:
            return
    for node in nodes:
        listed, required = node.get("properties"), node.get("required", [])
        if not isinstance(listed, dict) or not isinstance(required, list) or node.keys() & {"const", "enum", *_OPENING}:
            continue
        if all(isinstance(key, str) and key in listed for key in required):
            node["additionalProperties"] = False


def _keys_as_pattern(node: dict[str, Any]) -> None:
    """llguidance ignores `propertyNames`, so a record's rule for its keys is restated in keywords that it follows."""
    names = node.get("propertyNames")
    if not isinstance(names, dict) or node.keys() & {"properties", "patternProperties"}:
        return
    values, keys = node.get("additionalProperties", True), [names["const"]] if "const" in names else names.get("enum")
    pattern = _UUID.format("[1-8]") if names.get("format") == "uuid" else names.get("pattern")
    if isinstance(keys, list):
        pattern = "^({})$".format("|".join(re.sub(r"[\\^$.|?*+()[\]{}]", r"\\\g<0>", str(key)) for key in keys))
    if isinstance(pattern, str):
        node |= {"patternProperties": {pattern: values}, "additionalProperties": False}


def _without_assertions(pattern: str) -> str:
    """The pattern without its look-arounds and word boundaries. It matches all that the original does."""
    kept, depth = [], 0  # `depth` counts the open groups from a look-around inwards.
    for token in _PATTERN_TOKEN.findall(pattern):
        if depth:
            depth += token.startswith("(") - (token == ")")
        elif token.startswith("(?"):
            depth = 1
        elif token not in (r"\b", r"\B"):
            kept.append(token)
    return "".join(kept)


def _check_pattern(pattern: str) -> None:
    """Raise `ValueError` if the runtime could not check the pattern either, so that every sample would fail."""
    from scaffolding.types.validation import compile_pattern

    compile_pattern(pattern)


def _compiles(schema: dict[str, Any]) -> bool:
    from llguidance import LLMatcher

    return not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema))


def _subschemas(schema: object) -> Iterator[dict[str, Any]]:
    """Yield the schema and those in it. A node's children are looked up after the caller has edited it."""
    pending = [schema]
    while pending:
        if isinstance(node := pending.pop(), dict):
            yield node
            pending += [node.get(key) for key in _ONE_SCHEMA]
            pending += [each for key in _MANY_SCHEMAS if isinstance(node.get(key), list) for each in node[key]]
            pending += [
                each for key in _NAMED_SCHEMAS if isinstance(node.get(key), dict) for each in node[key].values()
            ]
