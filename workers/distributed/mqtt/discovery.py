"""What a fleet says besides tasks and results."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from scaffolding.workers.distributed.rpc import Hello
from scaffolding.workers.distributed.rpc.messages import Model, validated, versioned

GREETING = b'{"v":1}'  # from a client, which members answer with their announcements
MAX_NOTICE_BYTES = 2**16


class Announcement(Hello):
    age: Annotated[float, Field(ge=0, allow_inf_nan=False)]  # seconds since it first joined: clocks need not agree

    @classmethod
    def decode(cls, data: bytes) -> "Announcement":
        """Raises `Malformed`."""
        return validated(_ANNOUNCEMENT, versioned(data, MAX_NOTICE_BYTES))


class Refusal(Model):
    """Why a client will not use a member, for the member's operator."""

    v: Literal[1]
    refused: Annotated[str, Field(max_length=2000)]

    @staticmethod
    def is_one(data: bytes) -> bool:
        """It shares a topic with the link's frames."""
        return b'"refused"' in data[:24]

    @staticmethod
    def decode(data: bytes) -> "Refusal":
        """Raises `Malformed`."""
        return validated(_REFUSAL, versioned(data, MAX_NOTICE_BYTES))


_ANNOUNCEMENT = TypeAdapter(Announcement)  # building one takes longer than reading a message
_REFUSAL = TypeAdapter(Refusal)
