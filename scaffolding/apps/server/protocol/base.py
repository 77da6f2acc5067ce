"""Strict parsing of clients' JSON. An unknown field is refused, and null means that a field was left out."""

from typing import Annotated, Self, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from scaffolding.apps.server.errors import ApiError, invalid

T = TypeVar("T")
# Validation stops at the first bad item, or a long list of them would cost one error object each.
FailFastList: TypeAlias = Annotated[list[T], Field(fail_fast=True)]
TokenIds: TypeAlias = FailFastList[Annotated[int, Field(ge=0, lt=2**31)]]

# These OpenAI fields are accepted on routes that lack the feature, but only with a value that asks for nothing. Many
# clients always send them.
_NO_OP_VALUES: dict[str, tuple[object, ...]] = {
    "annotations": ([],),
    "best_of": (1,),
    "echo": (False,),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "parallel_tool_calls": (True, False),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
}


class StrictModel(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            document = from_json(data, allow_inf_nan=False)
        except ValueError as error:
            raise invalid(f"The body is not valid JSON: {error}.") from None
        if not isinstance(document, dict):
            raise invalid("The body must be a JSON object.")
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            # Pydantic's error path includes the type names of union members, which mean nothing to a client.
            param = ".".join(str(part) for part in first["loc"] if part != "str" and "[" not in str(part))
            raise invalid(f"{param}: {first['msg'].removeprefix('Value error, ')}.", param) from None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            raise ValueError("Input should be an object")
        given = {name: value for name, value in fields.items() if value is not None}
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for name, value in given.items():
            if name not in known and value not in _NO_OP_VALUES.get(name, ()):
                message = f"This server does not support the field {name!r:.60}: leave it out."
                raise ApiError(400, "unsupported_parameter", message, param=name[:60])
        return given
