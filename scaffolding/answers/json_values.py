"""The "json" kind. Each value is serialized in one canonical way, so a vote only has to compare strings."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from scaffolding.answers.statements import searchable
from scaffolding.errors import ConfigError
from scaffolding.types.base import escape_surrogates

MAX_LENGTH = 1_000_000  # In characters.
MAX_DEPTH = 100
_MAX_PADDING_ZEROS = 30  # A number that needs more zeros than this is written with an exponent.
_NUMBER = re.compile(r"(-?)(\d+)\.?(\d*)(?:[eE]([-+]?\d{1,18}))?")
_FENCE = re.compile(r"^[ \t]*+```.*+$", re.MULTILINE)


@dataclass(frozen=True)
class Json:
    """The answer is the sample's JSON value, or the part of it at `field`: keys and list indices, joined by dots."""

    field: str | None = None

    def __post_init__(self) -> None:
        if self.field is not None and not (isinstance(self.field, str) and all(self.field.split("."))):
            raise ConfigError(f"A field is keys or list indices joined by dots, as in items.0.name; got {self.field!r}")

    def extract(self, text: str, *, cut_off: bool = False) -> str | None:
        for piece in _possible_json(text):
            try:
                value = parse_json(piece)
            except ValueError:
                continue
            # A number that was cut off may be incomplete: 12 could become 125.
            if cut_off and isinstance(value, _Number):
                return None
            try:
                for step in self.field.split(".") if self.field else ():
                    value = value[int(step) if isinstance(value, list) and step.isdecimal() else step]
                return canonical_json(value)
            except (LookupError, TypeError, ValueError):
                return None
        return None

    def equivalent(self, a: str, b: str) -> bool:
        return self.key(a) == self.key(b)

    @staticmethod
    def key(answer: str) -> str:
        """The canonical JSON of `answer`. Other text counts as a JSON string, so a gold answer needs no quotes."""
        try:
            return canonical_json(parse_json(answer))
        except ValueError:
            return canonical_json(answer)


@dataclass(frozen=True, slots=True)
class _Number:
    """A JSON number, kept as text. A float would merge long ids, and 1e999999999 is too large to expand."""

    text: str

    def __str__(self) -> str:
        """The canonical spelling, which is the same for 1, 1.0 and 10e-1."""
        if not (match := _NUMBER.fullmatch(self.text)):
            raise ValueError("The exponent is too long")
        sign, whole, fraction, exponent = match.groups()
        padded = (whole + fraction).lstrip("0")
        digits = padded.rstrip("0")
        power = int(exponent or 0) - len(fraction) + len(padded) - len(digits)
        if not digits:
            return "0"
        if 0 <= power <= _MAX_PADDING_ZEROS:
            return sign + digits + "0" * power
        if 0 < -power <= len(digits) + _MAX_PADDING_ZEROS:
            digits = digits.zfill(1 - power)
            return f"{sign}{digits[:power]}.{digits[power:]}"
        return f"{sign}{digits}e{power}"


def parse_json(text: str) -> Any:
    """Parse `text` for `canonical_json`. Raises `ValueError` if it is not JSON, or is too long or too deep."""
    if len(text) > MAX_LENGTH:
        raise ValueError("The JSON is too long")
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise ValueError("The JSON is too deep") from None


def canonical_json(value: Any) -> str:
    """Serialize with sorted keys and no spaces. A lone surrogate is written as an escape."""
    return escape_surrogates(_serialize(value, MAX_DEPTH))


def _serialize(value: Any, depth_left: int) -> str:
    if not isinstance(value, dict | list):
        return str(value) if isinstance(value, _Number) else _ENCODER.encode(value)
    if not depth_left:
        raise ValueError("The JSON is too deep")
    if isinstance(value, list):
        return f"[{','.join([_serialize(item, depth_left - 1) for item in value])}]"
    return (
        f"{{{','.join([f'{_ENCODER.encode(key)}:{_serialize(value[key], depth_left - 1)}' for key in sorted(value)])}}}"
    )


def _refuse_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_int=_Number, parse_float=_Number, parse_constant=_refuse_constant)
_ENCODER = json.JSONEncoder(ensure_ascii=False)


def _possible_json(text: str) -> Iterator[str]:
    """The parts of `text` that may hold the value: all of it, what follows the reasoning, and the last code block.

    The unchanged text is tried first, because a JSON string may itself contain a reasoning tag.
    """
    yield text
    yield (text := searchable(text))
    blocks = _FENCE.split(text)  # Prose and code blocks alternate.
    if len(blocks) > 1 and len(blocks) % 2:
        yield blocks[-2]
