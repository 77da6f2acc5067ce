"""How long each side of a link waits for the other."""

from dataclasses import dataclass

from scaffolding.errors import ConfigError
from scaffolding.types.base import check_seconds


@dataclass(frozen=True, kw_only=True)
class Timing:
    """Seconds. Each side counts silence in its own beats, so time that its own loop was stalled does not count."""

    beat: float = 1.0  # between heartbeats; a lost task or result is noticed at the next one that gets through
    silence: float = 10.0  # without a word from a member, before its tasks go to others
    client_silence: float = 30.0  # without a word from a client, before a member drops its work
    cancel: float = 2.0  # that a cancelled task waits to hear what it used

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_seconds(name, value)
        if min(self.silence, self.client_silence) < 2 * self.beat:
            raise ConfigError(f"A silence must last at least two heartbeats, which is {2 * self.beat:g} s.")
