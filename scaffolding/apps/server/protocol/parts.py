"""The nested parts of a request: messages, tools, the response format and the controls of thinking.

OpenAI's client adds `parsed`, `parsed_arguments` and `index` to a response and sends them back in the next request, so
those fields are accepted and ignored.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import AfterValidator, Field, ValidationError, field_validator, model_validator

from scaffolding.apps.server.protocol.base import FailFastList, StrictModel, TokenIds
from scaffolding.apps.server.thoughts import with_thought
from scaffolding.types.image import Image, from_url
from scaffolding.types.json_schema import schema_text
from scaffolding.types.prompt import Message, ToolCall, ToolSpec

TOOL_CHOICES = ("auto", "none", "required")
_ROLE_OF_FIELD = dict.fromkeys(("tool_calls", "token_ids", "reasoning_content", "reasoning"), "assistant") | {
    "name": "tool"
}
_PART_FORMS = '{"type": "text", "text": "..."} and {"type": "image_url", "image_url": {"url": "data:..."}}'


def _within_limits(schema: dict[str, Any]) -> dict[str, Any]:
    schema_text(schema)
    return schema


_Schema: TypeAlias = Annotated[dict[str, Any], AfterValidator(_within_limits)]


class _FunctionCall(StrictModel):
    name: str
    arguments: str
    parsed_arguments: Any = None


class _ToolCall(StrictModel):
    id: str
    type: Literal["function"] = "function"
    function: _FunctionCall
    index: int | None = None


class _ImageUrl(StrictModel):
    url: str
    detail: Literal["auto", "low", "high"] = "auto"  # This is ignored, because the model's image processor decides.

    @classmethod
    def checked(cls, fields: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError:  # Inside a union, pydantic would report the error of another member.
            raise ValueError('image_url needs a url, and its detail is "auto", "low" or "high"') from None


class ChatMessage(StrictModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | FailFastList[_ImageUrl | str] = ""  # It stays a list only if it has images.
    reasoning_content: str = ""  # An assistant's thought, as DeepSeek and SGLang name it.
    reasoning: str = ""  # The same, as vLLM and Ollama name it.
    tool_calls: FailFastList[_ToolCall] = Field(default=[])
    tool_call_id: str | None = None
    name: str | None = None  # This names the tool in a tool result. It is ignored, since `tool_call_id` says the same.
    parsed: Any = None
    token_ids: TokenIds | None = None  # The token ids of an assistant's earlier turn let it hit the prefix cache.

    @model_validator(mode="after")
    def _check_role_fields(self) -> Self:
        for field, role in _ROLE_OF_FIELD.items():
            if getattr(self, field) and self.role != role:
                raise ValueError(f"Only a message of the role {role} can have the field {field!r}")
        if (self.role == "tool") != (self.tool_call_id is not None):
            raise ValueError("A message of the role tool needs a tool_call_id, and no other takes one")
        if self.image_count and self.role not in ("user", "tool"):
            raise ValueError("Only a message of the role user or tool can have images")
        if self.reasoning and self.reasoning_content and self.reasoning != self.reasoning_content:
            raise ValueError("reasoning and reasoning_content disagree: send one of them")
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
                case {"type": "image_url", "image_url": dict(image_url)} if len(part) == 2:
                    parts.append(_ImageUrl.checked(image_url))
                case _:
                    raise ValueError(f"Only parts of these forms are supported: {_PART_FORMS}")
        return "\n".join(parts) if all(isinstance(part, str) for part in parts) else parts

    @property
    def image_count(self) -> int:
        return 0 if isinstance(self.content, str) else sum(isinstance(part, _ImageUrl) for part in self.content)

    def message(self) -> Message:
        calls = [ToolCall(id=c.id, name=c.function.name, arguments=c.function.arguments) for c in self.tool_calls]
        role = "system" if self.role == "developer" else self.role
        ids = tuple(self.token_ids) if self.token_ids else None
        content: str | list[str | Image] = (
            self.content
            if isinstance(self.content, str)
            else [part if isinstance(part, str) else from_url(part.url) for part in self.content]
        )
        if isinstance(content, str) and (thought := self.reasoning_content or self.reasoning):
            content = with_thought(thought, content)
        return Message(
            role=role, content=content, tool_calls=tuple(calls), tool_call_id=self.tool_call_id, token_ids=ids
        )


def messages_of(turns: Sequence[ChatMessage]) -> list[Message]:
    """Convert a chat. Leading developer and system messages become one, as many templates read only the first."""
    messages = [turn.message() for turn in turns]
    leading = len(list(takewhile(lambda message: message.role == "system", messages)))
    if any(turn.role == "developer" for turn in turns[:leading]):
        messages[:leading] = [Message(role="system", content="\n\n".join(each.content for each in messages[:leading]))]
    return messages


def thinking_of(switch: object) -> object:
    """Convert `thinking` as DeepSeek, GLM and Kimi take it to the boolean that is our own form."""
    match switch:
        case bool():
            return switch
        case {"type": "enabled" | "disabled" as state} if switch == {"type": state}:
            return state == "enabled"
    raise ValueError('Give true, false, {"type": "enabled"} or {"type": "disabled"}')


class Reasoning(StrictModel):
    """The controls of thinking in one object, as SGLang takes them."""

    effort: str | None = None
    enabled: bool | None = None


class _FunctionDefinition(StrictModel):
    name: str
    description: str = ""
    parameters: _Schema = Field(default={"type": "object", "properties": {}})
    strict: bool = False

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        return ToolSpec(name).name


class ChatTool(StrictModel):
    type: Literal["function"]
    function: _FunctionDefinition

    def spec(self) -> ToolSpec:
        return ToolSpec(self.function.name, self.function.description, self.function.parameters)


def tool_choice_of(choice: object) -> object:
    """Convert OpenAI's `tool_choice` to the string that `Sampling` takes: a mode, or a function's name."""
    match choice:
        case {"type": "function", "function": {"name": str(name)}} if name not in TOOL_CHOICES:
            return name
        case str() if choice in TOOL_CHOICES:
            return choice
    raise ValueError(
        'Give "auto", "none", "required", or {"type": "function", "function": {"name": ...}} with another name'
    )


class _NamedSchema(StrictModel):
    json_schema: _Schema = Field(alias="schema")
    name: str = ""  # Neither the name nor the description is shown to the model.
    description: str = ""
    strict: bool = True  # This is ignored, because a schema is always enforced.


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None

    @model_validator(mode="after")
    def _check_schema_matches_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('The type "json_schema" needs the field json_schema, and no other type takes it')
        return self

    def required_schema(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.json_schema
        return {"type": "object"} if self.type == "json_object" else None
