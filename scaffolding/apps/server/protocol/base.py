"""How JSON from clients is read. A field that is not declared is refused, and a null stands for a field left out."""

from typing import Annotated, Self, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from scaffolding.apps.server.errors import ApiError, invalid

T = TypeVar("T")
Many: TypeAlias = Annotated[list[T], Field(fail_fast=True)]  # or a long list of wrong items would cost an error each
TokenIds: TypeAlias = Many[Annotated[int, Field(ge=0, lt=2**31)]]

# Features of OpenAI's that a route lacks, each with the values that ask for nothing. Many clients always send those.
_IDLE: dict[str, tuple[object, ...]] = {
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


class Body(BaseModel):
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
            fault = error.errors(include_input=False)[0]
            # Pydantic also lists the members of unions that it tried, by the names of their types.
            param = ".".join(str(part) for part in fault["loc"] if part != "str" and "[" not in str(part))
            raise invalid(f"{param}: {fault['msg'].removeprefix('Value error, ')}.", param) from None

    @model_validator(mode="before")
    @classmethod
    def _only_what_we_honour(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            raise ValueError("Input should be an object")
        given = {name: value for name, value in fields.items() if value is not None}
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for name, value in given.items():
            if name not in known and value not in _IDLE.get(name, ()):
                message = f"This server does not support the field {name!r:.60}: leave it out."
                raise ApiError(400, "unsupported_parameter", message, param=name[:60])
        return given
