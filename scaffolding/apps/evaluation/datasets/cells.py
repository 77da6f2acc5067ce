"""Converts a cell's value to a question, an id, a gold answer or choices. A bad value raises `ValueError`."""

import json
import re
from decimal import Decimal, InvalidOperation
from string import ascii_uppercase

from scaffolding import answers
from scaffolding.answers.math.stated_unit import with_unit
from scaffolding.apps.evaluation.datasets.table import JsonNumber

_MAX_EXPONENT = 400  # No float has a larger exponent, and writing out 1e999999999 would take a gigabyte.
_FINAL_LINE = re.compile(r"####[ \t]*([^#\n]*)\Z")  # GSM8K ends each solution with "#### answer".


def text_of(value: object) -> str:
    """Return a cell's value as text, which is empty for a missing value."""
    if isinstance(value, list) and len(value) < 2:
        return text_of(value[0]) if value else ""
    if isinstance(value, list | dict):
        raise ValueError(f"must be text or a number, and is {value!r:.60}")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, JsonNumber | float | Decimal):
        return _number(str(value))
    try:
        data = value if isinstance(value, bytes) else ("" if value is None else str(value)).encode()
        return data.decode().replace("\r\n", "\n").strip()
    except UnicodeError:
        raise ValueError("is not valid Unicode") from None


def gold_of(value: object) -> str:
    """Return the gold answer. For a worked solution, that is its final or boxed answer."""
    text = text_of(value)
    if final := _FINAL_LINE.search(text):
        return final[1]
    return (answers.extract(text) or text) if "\\boxed" in text else text


def gold_with_unit(value: object, gold: str) -> str | None:
    """Return `gold` as the worked solution states it, or None unless extraction took a unit from it."""
    text = text_of(value)
    return stated if "\\boxed" in text and (stated := with_unit(gold, text)) != gold else None


def choices_of(value: object) -> dict[str, str]:
    """Return choices by label, from a list, an object keyed by label, or ARC's `{"label": [], "text": []}`.

    Empty choices are kept, because a gold answer given as an index counts them.
    """
    if isinstance(value, str) and value.strip():
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError(f"must be a JSON list, and are {value!r:.60}") from None
    if isinstance(value, dict) and isinstance(value.get("text"), list) and isinstance(value.get("label"), list):
        value = dict(zip(map(text_of, value["label"]), value["text"], strict=False))
    if value is None or (isinstance(value, str) and not value.strip()):
        return {}
    if not isinstance(value, list | dict) or len(value) > len(ascii_uppercase):
        raise ValueError(f"must be a list of at most {len(ascii_uppercase)}, and are {value!r:.60}")
    pairs = value.items() if isinstance(value, dict) else zip(ascii_uppercase, value, strict=False)
    return {label: text_of(choice) for label, choice in pairs}


def letter_of(value: object, choices: dict[str, str]) -> str:
    """Return the letter of the choice that `value` names by label, by text or, if it is a number, by index from 0.

    Empty choices are not shown to the model, so they get no letter.
    """
    if not (gold := text_of(value)):
        return ""
    labels, texts = [label.casefold() for label in choices], list(choices.values())
    if (label := gold.strip("().").casefold()) in labels:
        index = labels.index(label)
    elif isinstance(value, JsonNumber | int | float) and gold in map(str, range(len(choices))):
        index = int(gold)
    elif not isinstance(value, JsonNumber | int | float) and gold in texts:
        index = texts.index(gold)
    else:
        raise ValueError(f"{gold!r:.60} names no choice. Give its letter")
    if not texts[index]:
        raise ValueError(f"{gold!r:.60} names an empty choice. Fill it in")
    return ascii_uppercase[sum(map(bool, texts[:index]))]


def _number(written: str) -> str:
    try:
        number = Decimal(written)
    except InvalidOperation:  # The exponent is beyond Decimal's range.
        return written
    if number.is_nan():  # Pandas writes NaN for an empty cell.
        return ""
    if number.is_infinite() or abs(number.adjusted()) > _MAX_EXPONENT:
        return written
    digits = f"{number:f}"
    return digits.rstrip("0").removesuffix(".") if "." in digits else digits
