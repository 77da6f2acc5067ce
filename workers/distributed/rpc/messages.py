"""Version 1 of the wire format. A message is a `Frame` of items, as JSON in UTF-8.

Fields that were not set are left out, unknown fields of these models are ignored, and NaN and the infinities are the
strings "NaN", "Infinity" and "-Infinity".

Tasks and capabilities refuse unknown fields. So that a peer from before images and adapters can work with a later one,
a task leaves those out unless it uses them, and a `Hello` has them beside its capabilities.
"""

import json
import math
from typing import Annotated, Any, Literal, Self, TypeAlias, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    TypeAdapter,
    model_serializer,
    model_validator,
)
from pydantic_core import PydanticSerializationError, from_json

from scaffolding.types.tasks import Delta, GenerateTask, Score, ScoreTask
from scaffolding.worker import Capabilities

T = TypeVar("T")

VERSION = 1
MAX_BYTES = 1_900_000  # of one message; Mosquitto 2.1 takes packets of 2,000,000
MAX_RESULT_BYTES = 2**27  # of one result, which crosses in parts
_BESIDE = ("images", "adapters")

Id: TypeAlias = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]  # safe in a topic and in a log
Count: TypeAlias = Annotated[int, Field(ge=0, lt=2**63)]


class Malformed(ValueError):
    """A message that cannot be read. The text says why, and quotes none of it."""


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


class Hello(Model):
    """What a member says of itself."""

    v: Literal[1]
    member: Id  # new for each `Host`, so a restarted member is another member
    name: Annotated[str, Field(max_length=300)]  # for errors and traces
    model: Annotated[str, Field(max_length=1000)]  # equal for interchangeable members; the transport compares it
    capabilities: Capabilities
    capacity: Annotated[int, Field(ge=1, le=100_000)]

    @model_serializer(mode="wrap")
    def _move_out(self, dump: SerializerFunctionWrapHandler) -> Any:
        fields = dump(self)
        return fields | {name: value for name in _BESIDE if (value := fields["capabilities"].pop(name, None))}

    @model_validator(mode="before")
    @classmethod
    def _move_in(cls, fields: Any) -> Any:
        if not (isinstance(fields, dict) and isinstance(able := fields.get("capabilities"), dict)):
            return fields
        return fields | {"capabilities": able | {name: fields[name] for name in _BESIDE if name in fields}}

    def encode(self) -> bytes:
        return encode(self)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Raises `Malformed`."""
        return validated(TypeAdapter(cls), versioned(data, 2**16))


class Frame(Model):
    v: Literal[1]
    client: Id  # new for each `Proxy`
    member: Id
    epoch: Count  # the member's count of its sessions, as it may forget a client and meet it again; 0 from a client
    seq: Count  # from 0, in each direction of each session
    items: list[Any]  # validated one by one, so that a bad one does not take its neighbours with it


# From a client.


class Generate(Model):
    kind: Literal["generate"]
    id: Count  # of this attempt: a retry has another
    task: GenerateTask


class Judge(Model):
    kind: Literal["score"]
    id: Count
    task: ScoreTask


class Cancel(Model):
    kind: Literal["cancel"]
    id: Count


class Beat(Model):
    """The member cancels this client's attempts that are not listed, and answers with a `Pulse`."""

    kind: Literal["beat"]
    open: list[Count]


class Bye(Model):
    kind: Literal["bye"]


# From a member.


class Failure(Model):
    name: str  # of an error class
    message: str
    retry_after: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None


class Piece(Model):
    """What an attempt has emitted since its last piece. `result`, `score`, `error` or `cancelled` ends it."""

    kind: Literal["piece"]
    id: Count
    n: Count  # from 0 in each attempt, so a gap shows
    deltas: list[Delta] = Field(default_factory=list)
    result: Delta | None = None
    score: Score | None = None
    error: Failure | None = None
    cancelled: bool = False


class Pulse(Model):
    kind: Literal["pulse"]
    state: Literal["serving", "draining", "closed"]
    unknown: list[Count] = Field(default_factory=list)  # attempts in the client's beat that the member does not hold


class Part(Model):
    """A slice of an item that is too large for one message."""

    kind: Literal["part"]
    index: Count
    last: bool
    data: str  # base64


Request: TypeAlias = Generate | Judge | Cancel | Beat | Bye
Reply: TypeAlias = Piece | Pulse | Part
FRAME = TypeAdapter(Frame)
REQUEST: TypeAdapter[Request] = TypeAdapter(Annotated[Request, Field(discriminator="kind")])
REPLY: TypeAdapter[Reply] = TypeAdapter(Annotated[Reply, Field(discriminator="kind")])


def encode(model: BaseModel) -> bytes:
    sampling = model.task.sampling if isinstance(model, Generate) else None
    reset = sampling and sampling.adapter is None and "adapter" in sampling.model_fields_set
    unused: Any = {"task": {"sampling": {"adapter"}}} if reset else None
    try:
        return model.__pydantic_serializer__.to_json(model, exclude_unset=True, exclude=unused)
    except PydanticSerializationError:  # a lone surrogate has no UTF-8, but JSON can escape it
        fields = model.model_dump(exclude_unset=True, exclude=unused)
        return json.dumps(_plain(fields), separators=(",", ":")).encode()


def parsed(data: bytes) -> Any:
    try:
        return from_json(data)
    except ValueError:
        try:
            return json.loads(data.decode())  # slower, but it reads lone surrogates
        except (ValueError, RecursionError):
            raise Malformed("it is not JSON") from None


def versioned(data: bytes, limit: int) -> Any:
    if len(data) > limit:
        raise Malformed(f"it has {len(data):,} bytes, and the limit is {limit:,}")
    fields = parsed(data)
    if not isinstance(fields, dict) or fields.get("v") != VERSION:
        raise Malformed(f"it is not of version {VERSION}: use the same release of Scaffolding on both sides")
    return fields


def validated(adapter: TypeAdapter[T], fields: object) -> T:
    try:
        return adapter.validate_python(fields)
    except (ValueError, TypeError, RecursionError):  # pydantic's own text would quote the input
        raise Malformed("a field is missing or has the wrong type") from None


def attempt_of(fields: object) -> int | None:
    """The id of an item that is otherwise unreadable, so that its task can fail with the reason."""
    number = fields.get("id") if isinstance(fields, dict) else None
    return number if type(number) is int and 0 <= number < 2**63 else None


def printable(text: str) -> str:
    """A peer's words, safe for a terminal or a log."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _plain(value: object) -> object:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(each) for each in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value
