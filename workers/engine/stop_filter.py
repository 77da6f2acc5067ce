"""`StopFilter`: a vectorized pre-check that finds the few tokens of a step that could end their requests.

Each token id has flags, as the bits of an int64, and each sequence has a stop mask of the flags that concern it. Only a
token that matches its sequence's mask goes through `Request.accept`, so most need no Python work of their own.
"""

from collections.abc import Collection, Iterable

import numpy as np
from numpy.typing import NDArray

from scaffolding.workers.engine.scheduler.radix_cache import Ints

_BYTE_FLAGS = 61  # the low bits: a token that contains byte b has bit b % 61
END = 1 << _BYTE_FLAGS  # set on end-of-sequence tokens
EVERY_TOKEN = END << 1  # set on all tokens, for requests that must see each one


def stop_mask_of(stops: Iterable[str], *, end: bool) -> int:
    """The stop mask for a request. A token can complete a stop string only if it contains that string's last byte."""
    return sum({1 << stop.encode()[-1] % _BYTE_FLAGS for stop in stops}) | END * end


class StopFilter:
    def __init__(self, pieces: list[bytes], eos_ids: Collection[int]) -> None:
        self._flags = np.full(len(pieces), EVERY_TOKEN, np.int64)
        owners = np.arange(len(pieces)).repeat(list(map(len, pieces)))
        data = np.frombuffer(b"".join(pieces), np.uint8).astype(np.int64)
        np.bitwise_or.at(self._flags, owners, 1 << data % _BYTE_FLAGS)
        self._flags[[token for token in eos_ids if token < len(pieces)]] |= END

    def flagged(self, tokens: Ints, stop_masks: NDArray[np.int64]) -> NDArray[np.bool_]:
        """For each token, whether it matches its sequence's mask. The negative `NOT_FINITE` always does."""
        matches: NDArray[np.bool_] = (self._flags[tokens] & stop_masks) != 0
        return matches | (tokens < 0)
