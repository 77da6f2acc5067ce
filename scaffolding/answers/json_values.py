"""Answers that are JSON values. Equal values get one spelling, so a vote compares strings."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from scaffolding.answers.statements import without_reasoning
from scaffolding.errors import ConfigError
from scaffolding.types.base import encodable

MAX_LENGTH = 1_000_000  # characters
MAX_DEPTH = 100
_PLAIN_ZEROS = 30  # a number that needs more is spelt with an exponent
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
        for reading in _readings(text):
            try:
                value = parsed(reading)
            except ValueError:
                continue
            if cut_off and isinstance(value, _Number):  # 12 may have been on its way to 125
                return None
            try:
                for step in self.field.split(".") if self.field else ():
                    value = value[int(step) if isinstance(value, list) and step.isdecimal() else step]
                return spelt(value)
            except (LookupError, TypeError, ValueError):
                return None
        return None

    def equivalent(self, a: str, b: str) -> bool:
        return self.key(a) == self.key(b)

    @staticmethod
    def key(answer: str) -> str:
        """What is no JSON stands for a string, so that a gold answer needs no quotes."""
        try:
            return spelt(parsed(answer))
        except ValueError:
            return spelt(answer)


@dataclass(frozen=True, slots=True)
class _Number:
    """Kept as text: floats would merge long ids, and 1e999999999 is no integer to compute."""

    text: str

    def __str__(self) -> str:
        if not (match := _NUMBER.fullmatch(self.text)):
            raise ValueError("The exponent is too long")
        sign, whole, fraction, exponent = match.groups()
        padded = (whole + fraction).lstrip("0")
        digits = padded.rstrip("0")
        power = int(exponent or 0) - len(fraction) + len(padded) - len(digits)
        if not digits:
            return "0"
        if 0 <= power <= _PLAIN_ZEROS:
            return sign + digits + "0" * power
        if 0 < -power <= len(digits) + _PLAIN_ZEROS:
            digits = digits.zfill(1 - power)
            return f"{sign}{digits[:power]}.{digits[power:]}"
        return f"{sign}{digits}e{power}"


def parsed(text: str) -> Any:
    """A value for `spelt`. Raises `ValueError` for what is not JSON, or is past the limits."""
    if len(text) > MAX_LENGTH:
        raise ValueError("The JSON is too long")
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise ValueError("The JSON is too deep") from None


def spelt(value: Any) -> str:
    """With sorted keys and no spaces. Half of a surrogate pair stays an escape."""
    return encodable(_spelt(value, MAX_DEPTH))


def _spelt(value: Any, room: int) -> str:
    if not isinstance(value, dict | list):
        return str(value) if isinstance(value, _Number) else _ENCODER.encode(value)
    if not room:
        raise ValueError("The JSON is too deep")
    if isinstance(value, list):
        return f"[{','.join([_spelt(item, room - 1) for item in value])}]"
    return f"{{{','.join([f'{_ENCODER.encode(key)}:{_spelt(value[key], room - 1)}' for key in sorted(value)])}}}"


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_int=_Number, parse_float=_Number, parse_constant=_refuse)
_ENCODER = json.JSONEncoder(ensure_ascii=False)


def _readings(text: str) -> Iterator[str]:
    """Where the value may be. The text is first taken as it is, since a JSON string may spell a reasoning tag."""
    yield text
    yield text.partition("</think>")[2]
    yield (text := without_reasoning(text))
    blocks = _FENCE.split(text)  # prose, code, prose, ...
    if len(blocks) > 1 and len(blocks) % 2:
        yield blocks[-2]
