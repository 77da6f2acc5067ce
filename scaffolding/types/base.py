"""`Value`, the base of our immutable pydantic models, and the checks for the arguments of plain functions."""

from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from scaffolding.errors import ConfigError


class Value(BaseModel):
    """A frozen pydantic model whose validation errors are short `ConfigError`s."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings")

    def __init__(self, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise ConfigError(_explain(type(self), error)) from None


def _explain(model: type[BaseModel], error: ValidationError) -> str:
    """The first of pydantic's errors as one line, with a suggestion for a misspelt field."""
    first = error.errors()[0]
    field = ".".join(map(str, first["loc"]))
    if first["type"] == "extra_forbidden":
        close = get_close_matches(field, model.model_fields, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"It has: {', '.join(model.model_fields)}."
        return f"{model.__name__} has no field {field!r}. {hint}"
    reason = first["msg"].removeprefix("Value error, ")
    if not field:
        return reason
    got = "" if first["type"] in ("missing", "value_error") else f", got {first['input']!r:.60}"
    return f"{model.__name__}.{field}: {reason[0].lower()}{reason[1:]}{got}"


def check_count(name: str, value: object, *, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ConfigError(f"{name} must be a whole number of at least {least}, got {value!r:.60}")


def check_seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e300:
        raise ConfigError(f"{name} must be a finite number of seconds above 0, got {value!r:.60}")
    return float(value)


def check_type(name: str, value: object, kind: type, *, optional: bool = False) -> None:
    if not isinstance(value, kind) and not (optional and value is None):
        raise ConfigError(f"{name} must be of type {kind.__name__}, got {value!r:.60}")


def check_controller(value: object) -> None:
    if isinstance(value, type):
        raise ConfigError(f"{value.__name__} is a class; a controller is an instance, such as {value.__name__}()")
    if not callable(value):
        hint = f" For a number of samples, write n={value}." if isinstance(value, int) else ""
        raise ConfigError(f"A controller is an async function of (ctx, prompt), got {value!r:.60}.{hint}")


def escape_surrogates(text: str) -> str:
    """Replace each lone surrogate with a backslash escape. UTF-8 cannot encode one, and JSON readers refuse it."""
    return text.encode(errors="backslashreplace").decode()
