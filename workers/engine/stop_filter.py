"""Picks out the few tokens of a step that could end their requests. The others then need no Python of their own.

Each token has a set of flags, as the bits of an int64, and each sequence watches for some of them.
"""

from collections.abc import Collection, Iterable

import numpy as np
from numpy.typing import NDArray

from scaffolding.workers.engine.scheduler.radix_cache import Ints

_BYTE_FLAGS = 61  # the low bits, for the bytes that a token's spelling has; several bytes share each
_END = 1 << _BYTE_FLAGS
EVERY_TOKEN = _END << 1


def stop_mask_of(stops: Iterable[str], *, end: bool) -> int:
    """A token can complete a stop string only if it has that string's last byte."""
    return sum({1 << stop.encode()[-1] % _BYTE_FLAGS for stop in stops}) | _END * end


class StopFilter:
    def __init__(self, pieces: list[bytes], eos_ids: Collection[int]) -> None:
        self._flags = np.full(len(pieces), EVERY_TOKEN, np.int64)
        owners = np.arange(len(pieces)).repeat(list(map(len, pieces)))
        spelled = np.frombuffer(b"".join(pieces), np.uint8).astype(np.int64)
        np.bitwise_or.at(self._flags, owners, 1 << spelled % _BYTE_FLAGS)
        self._flags[[token for token in eos_ids if token < len(pieces)]] |= _END

    def flagged(self, tokens: Ints, stop_masks: NDArray[np.int64]) -> NDArray[np.bool_]:
        """A negative token is a fault, which nobody may miss."""
        matches: NDArray[np.bool_] = (self._flags[tokens] & stop_masks) != 0
        return matches | (tokens < 0)
