"""Incremental detokenization, and stop strings.

It uses a table of each token's bytes, called `pieces`. Decoding a token is then one list lookup, stop strings match
across token boundaries, and a character that spans several tokens comes out whole.
"""

import codecs
import json
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple, cast

from scaffolding.errors import ConfigError
from scaffolding.reasoning.formats import TAGS
from scaffolding.types.sampling import Sampling, split_stops
from scaffolding.types.stop_strings import StopMatcher, find_stop

Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TurnStart(NamedTuple):
    """Where a generation begins in the model's turn."""

    prefix: str = ""  # the text that follows the prompt
    opener: str = ""  # the tag with which the prompt ends, if it has opened a thought
    may_think: bool = False  # The turn is expected to begin with a thought, whoever opens it.


def must_see_every_token(sampling: Sampling) -> bool:
    """Whether a stop string could be part of a tag, so that only a later token shows whether it has matched."""
    return bool(sampling.stop) and _any_inside_a_tag(split_stops(sampling)[1])


@lru_cache(maxsize=256)
def _any_inside_a_tag(stops: tuple[str, ...]) -> bool:
    return any(stop.lower() in tag.lower()[:-1] for stop in stops for tag in TAGS)


class Detokenizer:
    """The incremental detokenizer of one sequence, which also matches its stop strings.

    `unfinished` holds the bytes of a character that the prefix left incomplete.
    """

    __slots__ = ("_data", "_final_stops", "_pieces", "_read_offset", "_stop_last_bytes", "_stops")

    def __init__(self, pieces: list[bytes], sampling: Sampling, start: TurnStart, unfinished: bytes = b"") -> None:
        self._pieces = pieces
        self._stops = [stop.encode() for stop in sampling.stop]
        self._stop_last_bytes = {stop[-1] for stop in self._stops}
        self._final_stops = _FinalStops(sampling, start) if sampling.stop and split_stops(sampling)[1] else None
        if self._final_stops and self._final_stops.eager:
            self._stop_last_bytes = set(range(256))
        self._data = bytearray(unfinished)
        self._read_offset = 0

    def push(self, token: int) -> bool:
        """Add a token, and return whether it completes a stop string. The text is then cut just after that string."""
        return self.write(self._pieces[token])

    def write(self, piece: bytes) -> bool:
        """Like `push`, for bytes that are already decoded."""
        data = self._data
        data += piece
        # This runs for every streamed token, and few tokens hold the last byte of a stop string.
        if self._stop_last_bytes.isdisjoint(piece):
            return False
        end = find_stop(cast(bytes, data), self._stops, seen=len(data) - len(piece))
        if self._final_stops and (end is not None or self._final_stops.eager):
            end = self._final_stops.find(data)
        if end is None:
            return False
        del data[max(end, self._read_offset) :]
        return True

    def take(self) -> str:
        """Return the text that is new since the last call. An incomplete character is held back."""
        text, used = codecs.utf_8_decode(self._data[self._read_offset :], "replace")
        self._read_offset += used
        return text


class _FinalStops:
    """Decides whether a stop string is outside the thought. The turn is parsed only when one has occurred in it."""

    def __init__(self, sampling: Sampling, start: TurnStart) -> None:
        self.eager = must_see_every_token(sampling)
        self._sampling, self._start = sampling, start
        self._matcher: StopMatcher | None = None
        self._parsed = 0  # in bytes

    def find(self, data: bytearray) -> int | None:
        """The offset in `data`, all the bytes so far, at which the generation stops."""
        if self._matcher is None:
            prefix, opener, may_think = self._start
            self._matcher = StopMatcher(self._sampling, prefix, opener, thinks=may_think)
        # Invalid bytes are escaped and not replaced, so that a count of characters converts back to one of bytes.
        text, used = codecs.utf_8_decode(data[self._parsed :], "surrogateescape")
        offset, self._parsed = self._parsed, self._parsed + used
        end = self._matcher.push(text)
        return None if end is None else offset + len(text[:end].encode(errors="surrogateescape"))


def decode_bytes(pieces: list[bytes], ids: Sequence[int]) -> bytes:
    """Join the bytes of `ids`. The table is larger than the CPU's caches, and `itemgetter` overlaps the misses."""
    return b"".join(itemgetter(*ids)(pieces) if len(ids) > 1 else [pieces[token] for token in ids])


def split_incomplete_utf8(data: bytes) -> tuple[str, bytes]:
    """Decode UTF-8. Return the text, and the trailing bytes of an incomplete character."""
    decoder = Utf8Decoder("replace")
    return decoder.decode(data), decoder.getstate()[0]


def token_decoder_of(hf_tokenizer: Any) -> Callable[[str], bytes] | None:
    """Return a function from a token to its bytes, or None if they depend on its neighbours, as in WordPiece."""
    backend = getattr(hf_tokenizer, "backend_tokenizer", None)
    decoder = json.loads(backend.decoder.__getstate__()) if backend and backend.decoder else {}
    stages = {stage.get("type") for stage in decoder.get("decoders", [decoder])}
    if stages == {"ByteLevel"}:
        return _byte_level_bytes
    if stages & {"Metaspace", "Replace"} and stages <= {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}:
        return _sentencepiece_bytes
    return None


def token_bytes(hf_tokenizer: Any, size: int) -> list[bytes]:
    if (bytes_of := token_decoder_of(hf_tokenizer)) is None:
        raise ConfigError("The engine reads byte-level and SentencePiece tokenizers, and this model has neither.")
    pieces = [b""] * size  # Embeddings are often padded past the tokenizer's last id.
    added = hf_tokenizer.added_tokens_decoder
    for token, index in hf_tokenizer.get_vocab().items():
        if index < size:
            pieces[index] = bytes_of(token) if index not in added else b"" if added[index].special else token.encode()
    return pieces


# Byte-level BPE writes a printable Latin-1 byte as itself, and maps the other bytes to code points from 256 up.
_UNPRINTABLE_BYTES = [byte for byte in range(256) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
_TO_LATIN_1 = dict(enumerate(_UNPRINTABLE_BYTES, 256))
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_level_bytes(token: str) -> bytes:
    try:
        return token.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:  # The token is outside the byte alphabet, so it is literal text.
        return token.encode()


def _sentencepiece_bytes(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()
