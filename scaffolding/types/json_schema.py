"""A JSON schema as compact text, which is hashable and keeps the order in which the model must write the keys."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Any, TypeAlias

from pydantic import BaseModel, PlainValidator, PydanticUserError
from pydantic.json_schema import GenerateJsonSchema

MAX_CHARACTERS = 200_000  # The limit for a schema or a regex.

_INTEGER = "-?(0|[1-9][0-9]*)"
_DECIMAL = rf"{_INTEGER}(\.[0-9]+)?"
_KEY_PATTERNS = {"int": _INTEGER, "float": _DECIMAL, "decimal": _DECIMAL, "bool": "(true|false)"}
_NAIVE_DATETIME = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])T([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,6})?"


class ModelSchema(str):
    """A pydantic class's schema with the class itself, which also checks each sample. JSON keeps only the text."""

    model: type[BaseModel]


class SchemaGenerator(GenerateJsonSchema):
    """Adds patterns where pydantic's own schema would lead a grammar to values that the class rejects."""

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        result = super().decimal_schema(schema)
        for branch in result.get("anyOf", [result]):
            if branch.get("type") == "string":
                branch.setdefault("pattern", f"^{_DECIMAL}$")
        return result

    def datetime_schema(self, schema: Any) -> dict[str, Any]:
        if schema.get("tz_constraint") == "naive":  # The format date-time always has a time zone.
            return {"type": "string", "pattern": f"^{_NAIVE_DATETIME}$"}
        return super().datetime_schema(schema)

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        result = super().dict_schema(schema)
        if pattern := _KEY_PATTERNS.get(schema.get("keys_schema", {}).get("type")):
            values = result.get("additionalProperties", True)
            result |= {"patternProperties": {f"^{pattern}$": values}, "additionalProperties": False}
        return result


def schema_text(schema: object) -> str:
    """Convert a dict, JSON text or a pydantic model class to compact JSON text. Raises `ValueError` if it cannot."""
    if isinstance(schema, ModelSchema):
        return schema
    if isinstance(schema, str):
        _check_size(schema)
        return _compacted(schema)
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        return _of_model(schema)
    return _dumped(schema)


SchemaText: TypeAlias = Annotated[str, PlainValidator(schema_text, json_schema_input_type=str)]


@lru_cache(maxsize=64)  # This is cached because every override of a `Sampling` validates its schema again.
def _compacted(text: str) -> str:
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the schema is not JSON: {error}") from None
    return _dumped(schema)


@lru_cache(maxsize=64)
def _of_model(model: type[BaseModel]) -> str:
    try:
        text = ModelSchema(_dumped(model.model_json_schema(schema_generator=SchemaGenerator)))
    except (PydanticUserError, AttributeError) as error:
        raise ValueError(f"{model.__name__} has no JSON schema: {str(error).splitlines()[0]}") from None
    text.model = model
    return text


def _dumped(schema: object) -> str:
    if not isinstance(schema, Mapping):
        raise ValueError(f"a schema is a dict, the JSON text of one, or a pydantic model class, got {schema!r:.60}")
    try:
        text = json.dumps(dict(schema), ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"the schema is not JSON: {error}") from None
    _check_size(text)
    return text


def _check_size(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"the schema has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
