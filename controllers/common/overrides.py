"""Calls on the way to an answer: the options that they leave out, and going on when one fails."""

from collections.abc import Awaitable
from typing import Any

from scaffolding.errors import ConfigError, ScaffoldingError
from scaffolding.types.candidate import Candidate

# For text that is read and then dropped: the run's stop strings are not meant for it, and nobody will score it.
ASIDE: dict[str, Any] = {"stop": (), "ignore_eos": False, "logprobs": False, "top_logprobs": 0, "confidence": False}
# A format is meant for the answer, and not for a forced call or a critique on the way to it.
UNFORMATTED: dict[str, Any] = {"json_schema": None, "regex": None}


async def attempt(call: Awaitable[Candidate]) -> Candidate | None:
    """None if the call failed or ran out of budget, which the run has then recorded."""
    try:
        return await call
    except ConfigError:
        raise
    except ScaffoldingError:
        return None
