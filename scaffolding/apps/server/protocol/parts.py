"""The parts of a body: messages, tools and the response format.

OpenAI's client adds `parsed`, `parsed_arguments` and `index` to a reply, and sends them back. They are not read.
"""

from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import AfterValidator, Field, ValidationError, field_validator, model_validator

from scaffolding.apps.server.protocol.base import Body, Many, TokenIds
from scaffolding.types.image import Image, from_url
from scaffolding.types.json_schema import schema_text
from scaffolding.types.prompt import Message, ToolCall, ToolSpec

CHOICES = ("auto", "none", "required")
_PART_FORMS = '{"type": "text", "text": "..."} and {"type": "image_url", "image_url": {"url": "data:..."}}'


def _within_limits(schema: dict[str, Any]) -> dict[str, Any]:
    schema_text(schema)
    return schema


_Schema: TypeAlias = Annotated[dict[str, Any], AfterValidator(_within_limits)]


class _Function(Body):
    name: str
    arguments: str
    parsed_arguments: Any = None


class _Call(Body):
    id: str
    type: Literal["function"] = "function"
    function: _Function
    index: int | None = None


class _Picture(Body):
    url: str
    detail: Literal["auto", "low", "high"] = "auto"  # the model's own processor decides

    @classmethod
    def checked(cls, fields: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError:  # inside a union, pydantic would report the failure of another member
            raise ValueError('image_url needs a url, and its detail is "auto", "low" or "high"') from None


class Turn(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[_Picture | str] = ""  # a list only if it has images
    tool_calls: Many[_Call] = Field(default=[])
    tool_call_id: str | None = None
    name: str | None = None  # of the tool whose result this is, which the id already tells
    parsed: Any = None
    token_ids: TokenIds | None = None  # of an assistant's turn, with which it is found in the cache

    @model_validator(mode="after")
    def _fields_of_its_role(self) -> Self:
        for field, role in (("tool_calls", "assistant"), ("token_ids", "assistant"), ("name", "tool")):
            if getattr(self, field) and self.role != role:
                raise ValueError(f"Only a message of the role {role} can have the field {field!r}")
        if (self.role == "tool") != (self.tool_call_id is not None):
            raise ValueError("A message of the role tool needs a tool_call_id, and no other takes one")
        if self.pictures and self.role not in ("user", "tool"):
            raise ValueError("Only a message of the role user or tool can have images")
        return self

    @field_validator("content", mode="before")
    @classmethod
    def _parts(cls, content: object) -> object:
        if not isinstance(content, list):
            return content
        parts: list[Any] = []
        for part in content:
            match part:
                case {"type": "text", "text": str(text)} if len(part) == 2:
                    parts.append(text)
                case {"type": "image_url", "image_url": dict(picture)} if len(part) == 2:
                    parts.append(_Picture.checked(picture))
                case _:
                    raise ValueError(f"Only parts of these forms are supported: {_PART_FORMS}")
        return "\n".join(parts) if all(isinstance(part, str) for part in parts) else parts

    @property
    def pictures(self) -> int:
        return 0 if isinstance(self.content, str) else sum(isinstance(part, _Picture) for part in self.content)

    def message(self) -> Message:
        calls = [ToolCall(id=c.id, name=c.function.name, arguments=c.function.arguments) for c in self.tool_calls]
        role = "system" if self.role == "developer" else self.role
        ids = tuple(self.token_ids) if self.token_ids else None
        content: str | list[str | Image] = (
            self.content
            if isinstance(self.content, str)
            else [part if isinstance(part, str) else from_url(part.url) for part in self.content]
        )
        return Message(
            role=role, content=content, tool_calls=tuple(calls), tool_call_id=self.tool_call_id, token_ids=ids
        )


class _Offered(Body):
    name: str
    description: str = ""
    parameters: _Schema = Field(default={"type": "object", "properties": {}})
    strict: bool = False

    @field_validator("name")
    @classmethod
    def _as_a_spec_allows(cls, name: str) -> str:
        return ToolSpec(name).name


class Tool(Body):
    type: Literal["function"]
    function: _Offered

    def spec(self) -> ToolSpec:
        return ToolSpec(self.function.name, self.function.description, self.function.parameters)


def tool_choice_of(choice: object) -> object:
    """As `Sampling` spells it."""
    match choice:
        case {"type": "function", "function": {"name": str(name)}} if name not in CHOICES:
            return name
        case str() if choice in CHOICES:
            return choice
    raise ValueError(
        'Give "auto", "none", "required", or {"type": "function", "function": {"name": ...}} with another name'
    )


class _NamedSchema(Body):
    json_schema: _Schema = Field(alias="schema")
    name: str = ""  # neither this nor the description is shown to the model
    description: str = ""
    strict: bool = True  # a schema always holds


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None

    @model_validator(mode="after")
    def _schema_with_its_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('The type "json_schema" needs the field json_schema, and no other type takes it')
        return self

    def wanted(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.json_schema
        return {"type": "object"} if self.type == "json_object" else None
