"""A JSON schema as compact text, which is hashable and keeps the order in which the model must write the keys."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, TypeAlias

from pydantic import BaseModel, BeforeValidator, PydanticUserError

MAX_CHARACTERS = 200_000  # The limit for a schema or a regex.


def schema_text(schema: object) -> str:
    """Convert a dict, JSON text or a pydantic model class to compact JSON text. Raises `ValueError` if it cannot."""
    if isinstance(schema, str):
        _check_size(schema)
        return _compacted(schema)
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        return _of_model(schema)
    return _dumped(schema)


SchemaText: TypeAlias = Annotated[str, BeforeValidator(schema_text)]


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
        return _dumped(model.model_json_schema())
    except (PydanticUserError, AttributeError) as error:
        raise ValueError(f"{model.__name__} has no JSON schema: {str(error).splitlines()[0]}") from None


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
