"""Structured output: the request fields for `json_schema` and `regex` in each server's dialect."""

import json
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

Fields: TypeAlias = dict[str, Any]
Dialect: TypeAlias = Callable[[str], Fields]  # A dialect maps the schema's or the regex's text to request fields.

_SUBSCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
_SUBSCHEMA_KEYWORDS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_TYPES = ("object", "array", "string", "number", "boolean", "null")


def standard_schema(text: str) -> Fields:
    return _response_format(json.loads(text))


def openai_schema(text: str) -> Fields:
    """OpenAI's strict mode accepts only closed objects with every property required, so we tighten the schema.

    Output that matches the tightened schema also matches the original.
    """
    schema = json.loads(text)
    if schema == {"type": "object"}:
        return {"response_format": {"type": "json_object"}}
    for part in _subschemas(schema):
        if isinstance(keys := part.get("properties"), dict) and all(key in keys for key in _required(part)):
            part |= {"required": list(keys), "additionalProperties": False}
    return _response_format(schema)


def trtllm_schema(text: str) -> Fields:
    """TensorRT-LLM's own form. Given the standard form, release 1.2 takes the wrapper object for the schema."""
    return {"response_format": {"type": "json", "schema": json.loads(text)}}


def llama_cpp_schema(text: str) -> Fields:
    """llama.cpp treats the empty schema as no constraint, so that schema is sent as a union of all JSON types."""
    return {"json_schema": json.loads(text) or {"anyOf": [{"type": name} for name in _TYPES]}}


def top_level_regex(pattern: str) -> Fields:
    return {"regex": pattern}


def trtllm_regex(pattern: str) -> Fields:
    return {"response_format": {"type": "regex", "regex": pattern}}


def vllm_regex(pattern: str) -> Fields:
    return {"structured_outputs": {"regex": pattern}}


def _response_format(schema: Fields) -> Fields:
    described = {"name": "response", "schema": schema, "strict": True}
    return {"response_format": {"type": "json_schema", "json_schema": described}}


def _required(part: Fields) -> list[str]:
    return list(map(str, part["required"])) if isinstance(part.get("required"), list) else []


def _subschemas(schema: Fields) -> Iterator[Fields]:
    """Yield the schema and all nested schemas. A property that is named like a keyword is not mistaken for one."""
    pending: list[Any] = [schema]
    while pending:
        if isinstance(part := pending.pop(), list):
            pending += part
        elif isinstance(part, dict):
            pending += [part[keyword] for keyword in _SUBSCHEMA_KEYWORDS if keyword in part]
            pending += [
                list(part[keyword].values())
                for keyword in _SUBSCHEMA_MAP_KEYWORDS
                if isinstance(part.get(keyword), dict)
            ]
            yield part
