"""`json_schema` and `regex` in each server's own words."""

import json
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, TypeAlias

Fields: TypeAlias = dict[str, Any]
Dialect: TypeAlias = Callable[[str], Fields]  # from the option's value to the fields of a request

_NAMED_PARTS = ("properties", "patternProperties", "$defs", "definitions")
_PARTS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_TYPES = ("object", "array", "string", "number", "boolean", "null")
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_LOST_ON_LLAMA_CPP = {
    *("not", "if", "dependentRequired", "dependentSchemas", "propertyNames", "patternProperties", "multipleOf"),
    *("minProperties", "maxProperties", "uniqueItems", "contains"),
}
_LLAMA_CPP_FORMATS = {"date", "time", "date-time", "uuid", *(f"uuid{version}" for version in range(1, 6))}


def standard_schema(text: str) -> Fields:
    return _response_format(json.loads(text))


def openai_schema(text: str) -> Fields:
    """Strict mode takes only closed objects with every key required. What fits those also fits the schema as given."""
    schema = json.loads(text)
    if schema == {"type": "object"}:
        return {"response_format": {"type": "json_object"}}
    for part in _parts(schema):
        if isinstance(keys := part.get("properties"), dict) and all(key in keys for key in _required(part)):
            part |= {"required": list(keys), "additionalProperties": False}
    return _response_format(schema)


def trtllm_schema(text: str) -> Fields:
    """Not the standard form, in which release 1.2 takes the wrapper for the schema."""
    return {"response_format": {"type": "json", "schema": json.loads(text)}}


def llama_cpp_schema(text: str) -> Fields:
    """It takes the empty schema for none at all."""
    return {"json_schema": json.loads(text) or {"anyOf": [{"type": name} for name in _TYPES]}}


def plain_regex(pattern: str) -> Fields:
    return {"regex": pattern}


def trtllm_regex(pattern: str) -> Fields:
    return {"response_format": {"type": "regex", "regex": pattern}}


def vllm_regex(pattern: str) -> Fields:
    return {"structured_outputs": {"regex": pattern}}


@lru_cache(maxsize=64)
def lost_on_llama_cpp(text: str) -> str | None:
    """A keyword that llama.cpp would accept and then not enforce."""
    for part in _parts(json.loads(text)):
        lost = part.keys() & _LOST_ON_LLAMA_CPP
        if part.get("type") != "integer":
            lost |= part.keys() & _BOUNDS
        if "pattern" in part:
            lost |= part.keys() & {"minLength", "maxLength"}
        if "format" in part and str(part["format"]) not in _LLAMA_CPP_FORMATS:
            lost.add("format")
        if lost := {keyword for keyword in lost if part[keyword] is not False}:
            return min(lost)
    return None


def _response_format(schema: Fields) -> Fields:
    described = {"name": "response", "schema": schema, "strict": True}
    return {"response_format": {"type": "json_schema", "json_schema": described}}


def _required(part: Fields) -> list[str]:
    return list(map(str, part["required"])) if isinstance(part.get("required"), list) else []


def _parts(schema: Fields) -> Iterator[Fields]:
    """The schema and those within it, so that a property named like a keyword is not taken for one."""
    pending: list[Any] = [schema]
    while pending:
        if isinstance(part := pending.pop(), list):
            pending += part
        elif isinstance(part, dict):
            pending += [part[keyword] for keyword in _PARTS if keyword in part]
            pending += [list(part[keyword].values()) for keyword in _NAMED_PARTS if isinstance(part.get(keyword), dict)]
            yield part
