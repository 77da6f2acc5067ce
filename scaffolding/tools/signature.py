"""Converts a typed function's parameters to a JSON schema, and a model's JSON arguments to a call of that function."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from pydantic import ConfigDict, Field, ValidationError, create_model

from scaffolding.errors import ConfigError, WorkerError
from scaffolding.types.json_schema import SchemaGenerator

_ERRORS_SHOWN = 5


class ToolSignature:
    """A function's parameters as a pydantic model, which gives the `schema` and validates each call."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name = name
        try:
            parameters = inspect.signature(function, eval_str=True).parameters
        except (NameError, AttributeError, TypeError, ValueError) as error:
            raise ConfigError(f"The signature of the tool {name} cannot be read: {error}") from error
        # Arguments that a partial has bound may be secrets, so the model can neither see nor override them.
        bound = function.keywords if isinstance(function, partial) else {}
        # Fields are numbered and aliased, because a parameter may have a name that pydantic reserves.
        self._parameters = {f"p{at}": each for at, each in enumerate(parameters.values()) if each.name not in bound}
        fields: dict[str, Any] = {key: self._field(each) for key, each in self._parameters.items()}
        try:
            self._model = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
            self.schema = self._model.model_json_schema(schema_generator=_SchemaWithoutTitles)
        except (TypeError, NameError, RuntimeError) as error:
            reason = str(error).partition("\n")[0].partition(". ")[0]
            raise ConfigError(f"The tool {name} has a parameter that JSON cannot express: {reason}") from error
        self.schema.pop("title", None)

    def bind(self, function: Callable[..., Any], arguments: str) -> Callable[[], Any]:
        """Validate the JSON `arguments` and bind them to `function`. A `WorkerError` tells the model what is wrong."""
        try:
            values = self._model.model_validate_json(arguments.strip() or "{}")
        except ValidationError as error:
            errors = [": ".join(filter(None, (".".join(map(str, e["loc"])), e["msg"]))) for e in error.errors()]
            raise WorkerError(f"Wrong arguments for {self._name}. {'; '.join(errors[:_ERRORS_SHOWN])}") from None
        except Exception as error:  # A validator in the user's annotations may raise anything.
            raise WorkerError(f"Wrong arguments for {self._name}. {type(error).__name__}: {error}") from error
        given = [(each, getattr(values, key)) for key, each in self._parameters.items()]
        positional = [value for each, value in given if each.kind is each.POSITIONAL_ONLY]
        named = {each.name: value for each, value in given if each.kind is not each.POSITIONAL_ONLY}
        return partial(function, *positional, **named)

    def _field(self, parameter: inspect.Parameter) -> tuple[Any, Any]:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise ConfigError(f"The tool {self._name} takes {parameter}: name each parameter, or take a list or dict.")
        if parameter.annotation is parameter.empty:
            raise ConfigError(f"The parameter {parameter.name} of the tool {self._name} needs a type annotation.")
        default = ... if parameter.default is parameter.empty else parameter.default
        return Annotated[parameter.annotation, Field(alias=parameter.name)], default


class _SchemaWithoutTitles(SchemaGenerator):
    """Leaves out the fields' titles, which only repeat their names and would cost tokens in every prompt."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False
