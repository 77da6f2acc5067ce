"""Checks a model's JSON against a schema, with jsonschema. Every call here blocks, so make it on a thread.

A schema may come from a server's client. So no `$ref` is fetched, and a check has a time limit.
"""

import json
import re
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from datetime import datetime
from fractions import Fraction
from functools import lru_cache
from typing import Any, NoReturn

import jsonschema
import pydantic
import referencing
import regex
from jsonschema import Draft4Validator, Draft201909Validator, Draft202012Validator, ValidationError

from scaffolding.types.json_schema import ModelSchema

MAX_SECONDS = 2.0  # of CPU time for one check
# `regex` writes out a pattern's repeats as it compiles, with the GIL held. This many characters take about 30 ms.
MAX_UNROLLED = 50_000

_deadline: ContextVar[float] = ContextVar("deadline")  # on the checking thread's CPU clock
_PATTERN_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\[:\^?[a-z]+:\]|\\.|[^\\\]])*+\]?|\{(\d+)(?:,\d*)?\}|.", re.DOTALL)
# A comment, the verbose flag or a nested class could hide a bracket from `_PATTERN_TOKEN`. JSON Schema has none.
_FOREIGN_SYNTAX = re.compile(r"\(\?(?:#|[\w-]*[xV])|\[:(?!\^?[a-z]+:\])[^\[\]]*:\]")
_ESCAPE = re.compile(r"\\(?:[ux]\{([0-9A-Fa-f]{1,6})\}|.)")  # `regex` lacks the form \u{1F600}.

# These are named, because jsonschema's default set depends on which other packages are installed.
_FORMATS = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])
_FORMATS.checks("date-time", ValueError)(lambda text: not isinstance(text, str) or datetime.fromisoformat(text.upper()))


def violation(schema: str, text: str) -> str | None:
    """Why `text` does not satisfy `schema`, or None if it does. What cannot be checked does not satisfy it."""
    _deadline.set(time.thread_time() + MAX_SECONDS)
    try:
        value = json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        return f"it is not JSON ({error})"
    try:
        if failure := next(_validator(str(schema)).iter_errors(value), None):
            return f"at {failure.json_path:.100}, {failure.message:.300}"
        if isinstance(schema, ModelSchema):
            schema.model.model_validate_json(text)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        return f"{error.title} rejects {'.'.join(map(str, first['loc'])) or 'it':.100} ({first['msg']:.300})"
    except TimeoutError:
        return f"checking it takes more than {MAX_SECONDS:g} seconds, so simplify the schema or its patterns"
    except Exception as error:  # A malformed schema, or a validator in the user's class, may raise anything.
        return f"it cannot be checked ({type(error).__name__.lstrip('_')}: {error!s:.300})"
    return None


@lru_cache(maxsize=256)
def compile_pattern(pattern: str) -> Any:
    r"""A schema's `pattern`, compiled. Unlike `re`, `regex` reads `\p{L}`, frees the GIL, and takes a timeout."""
    if _FOREIGN_SYNTAX.search(pattern):
        raise ValueError(f"the pattern {pattern!r:.60} has a comment, a flag or a class that JSON Schema lacks")
    source = _ESCAPE.sub(lambda escape: rf"\U{escape[1]:0>8}" if escape[1] else escape[0], pattern)
    sizes, last = [0], 0  # the unrolled size of each open group, and of the item that a repeat would apply to
    for token in _PATTERN_TOKEN.finditer(source):
        if token[0] == "(":
            sizes.append(1)
            continue
        if token[0] in ("+", "*", "?") or token[1]:
            added = last * int(token[1] or token[0] == "+")
            last += added
        else:
            added = last = sizes.pop() if token[0] == ")" and len(sizes) > 1 else 1
        sizes[-1] += added
        if sizes[-1] > MAX_UNROLLED:
            raise ValueError(f"the pattern {pattern!r:.60} repeats to more than {MAX_UNROLLED:,} characters")
    try:
        return regex.compile(source)
    except regex.error as error:
        raise ValueError(f"the pattern {pattern!r:.60} is malformed: {error}") from None


@lru_cache(maxsize=64)
def _validator(text: str) -> Any:
    keywords: set[str] = set()
    drafts: list[Any] = []  # as declared or implied, from the innermost object to the root

    def read(node: dict[str, Any]) -> dict[str, Any]:
        keywords.update(node)
        if isinstance(node.get("items"), list):
            drafts.append(Draft201909Validator)
        if any(isinstance(node.get(key), bool) for key in ("exclusiveMinimum", "exclusiveMaximum")):
            drafts.append(Draft4Validator)
        if isinstance(node.get("required"), bool) and "type" in node:  # Many tools mark a property in this way.
            del node["required"]
        # On meeting `$schema`, jsonschema switches to its own class for that draft, which lacks our keywords.
        if isinstance(node.get("$schema"), str) and (declared := jsonschema.validators.validator_for(node, None)):
            drafts.append(declared)
            del node["$schema"]
        return node

    schema = json.loads(text, object_hook=read)
    if {"patternProperties", "unevaluatedProperties"} <= keywords:  # jsonschema would match these with no time limit.
        raise ValueError("patternProperties cannot go with unevaluatedProperties")
    return _bounded(drafts[-1] if drafts else Draft202012Validator)(
        schema, registry=referencing.Registry(), format_checker=_FORMATS
    )


@lru_cache
def _bounded(draft: Any) -> Any:
    """The validator class `draft`, with the time limit on every keyword and every pattern."""

    def additional_properties(validator: Any, allowed: Any, value: Any, schema: Any) -> Any:
        if isinstance(value, dict) and (patterns := schema.get("patternProperties")):
            value = {key: each for key, each in value.items() if not any(_matches(one, key) for one in patterns)}
        listed = {"properties": schema.get("properties", {})}
        return draft.VALIDATORS["additionalProperties"](validator, allowed, value, listed)

    def timed(keyword: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: _seconds_left() and keyword(*arguments)

    keywords = draft.VALIDATORS | {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": additional_properties,
        "multipleOf": _multiple_of,
    }
    return jsonschema.validators.extend(draft, {name: timed(keyword) for name, keyword in keywords.items()})


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Any]:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{value!r:.100} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: dict[str, Any], value: Any, schema: Any) -> Iterator[Any]:
    for key in value if isinstance(value, dict) else ():
        for pattern, subschema in patterns.items():
            if _matches(pattern, key):
                yield from validator.descend(value[key], subschema, path=key)


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Iterator[Any]:
    """jsonschema divides floats, by which 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _matches(pattern: str, text: str) -> bool:
    return compile_pattern(pattern).search(text, timeout=_seconds_left(), concurrent=True) is not None


def _seconds_left() -> float:
    if (left := _deadline.get() - time.thread_time()) <= 0:
        raise TimeoutError
    return left


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"it holds {name}")
