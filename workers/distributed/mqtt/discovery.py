"""The messages by which clients and members find each other: greeting, announcement and refusal."""

from typing import Annotated

from pydantic import Field, TypeAdapter

from scaffolding.workers.distributed.rpc import Hello
from scaffolding.workers.distributed.rpc.messages import MAX_HELLO_BYTES, VERSION, WireModel, parse_versioned, validate

GREETING = b'{"v":%d}' % VERSION  # A client publishes this on connecting, and members answer with announcements.


class Announcement(Hello):
    """A member's `Hello`, with its age, by which clients choose the model of the longest-serving member."""

    # The seconds since it first joined. It is not a timestamp, so the machines' clocks need not agree.
    age: Annotated[float, Field(ge=0, allow_inf_nan=False)]

    @classmethod
    def decode(cls, data: bytes) -> "Announcement":
        """Raises `MalformedMessage`."""
        return validate(_ANNOUNCEMENT, parse_versioned(data, MAX_HELLO_BYTES))


class Refusal(WireModel):
    """Tells a member why a client will not use it, so that the reason also appears in the member's log."""

    v: int
    refused: Annotated[str, Field(max_length=2000)]

    @staticmethod
    def is_one(data: bytes) -> bool:
        """Tell a refusal from an RPC frame, which arrives on the same topic, without parsing it."""
        return b'"refused"' in data[:24]

    @staticmethod
    def decode(data: bytes) -> "Refusal":
        """Raises `MalformedMessage`."""
        return validate(_REFUSAL, parse_versioned(data, MAX_HELLO_BYTES))


_ANNOUNCEMENT = TypeAdapter(Announcement)  # Building an adapter costs more than reading a message.
_REFUSAL = TypeAdapter(Refusal)
