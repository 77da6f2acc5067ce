"""The heartbeat interval and the timeouts of an RPC connection."""

from dataclasses import dataclass

from scaffolding.errors import ConfigError
from scaffolding.types.base import check_seconds


@dataclass(frozen=True, kw_only=True)
class Timeouts:
    """All values are in seconds.

    Each side measures silence by counting its own heartbeat ticks, so a stall of its own event loop is not blamed on
    the peer.
    """

    heartbeat: float = 1.0  # The interval. A lost request or response is noticed at the next heartbeat.
    silence: float = 10.0  # After this long without a message from a member, its tasks go to others.
    client_silence: float = 30.0  # After this long without a message from a client, its tasks are cancelled.
    cancel: float = 2.0  # A cancelled task waits this long for the member to report its token usage.

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_seconds(name, value)
        if min(self.silence, self.client_silence) < 2 * self.heartbeat:
            raise ConfigError(f"A silence must last at least two heartbeats, which is {2 * self.heartbeat:g} s.")
