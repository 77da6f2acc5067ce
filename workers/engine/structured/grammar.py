"""Builds the grammar for a task's JSON schema, regex or tool choice, in llguidance's dialect of Lark."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from scaffolding.errors import ConfigError
from scaffolding.types.prompt import ToolSpec
from scaffolding.types.sampling import forces_call
from scaffolding.types.tasks import GenerateTask
from scaffolding.workers.common.tool_calls.parser import CLOSE, END_THINK, OPEN, THINK, ToolCallFormat
from scaffolding.workers.engine.structured.schema import close_objects, drop_maxima_above, loosen

MAX_CALLS = 8  # tool calls in one constrained turn, so that a weak model eventually stops
# llguidance follows `$ref`s recursively. A few thousand levels overflow its stack, which kills the process.
MAX_DEPTH = 1000
# llguidance spends time or memory on these sizes before its own limits apply, and compiling cannot be interrupted.
MAX_PATTERN_LENGTH = 5000  # characters
MAX_PROPERTIES = 500  # of one object
MAX_ITEMS = 10_000  # the largest `minItems`, `maxItems`, `minProperties` or `maxProperties`

# llguidance's options for the whitespace between JSON tokens, strictest first. Turns use the first, which is the one
# spacing of `json.dumps`: given any choice, a small or hot model spends its tokens on blanks. The others serve only
# to continue a prefix that a caller has spaced in another way.
_SPACING_OPTIONS: dict[str, dict[str, Any]] = {
    "fixed": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
    "one line": {"whitespace_pattern": " "},
    "indented": {"whitespace_pattern": r" |\n[ \t]{0,24}"},
}
SPACINGS = tuple(_SPACING_OPTIONS)


@dataclass(frozen=True)
class GrammarSpec:
    """Everything that determines a task's grammar. It is the key in the cache of compiled grammars."""

    json_schema: str | None
    regex: str | None
    tools: tuple[ToolSpec, ...]  # the tools that may be called; without a schema or a regex, a call is required
    max_calls: int
    spacing: str = SPACINGS[0]

    @property
    def option(self) -> str:
        """The name of the `Sampling` option that error messages blame."""
        return "json_schema" if self.json_schema else "regex" if self.regex else "tool_choice"


def grammar_spec_of(task: GenerateTask) -> GrammarSpec | None:
    """The grammar that a task needs, or None if its output is unconstrained."""
    sampling, tools = task.sampling, task.prompt.tools
    choice = sampling.tool_choice
    calls_are_free = choice == "auto" or (choice == "none" and not tools)
    if sampling.json_schema is None and sampling.regex is None and calls_are_free:
        return None
    if choice in ("auto", "required"):
        spec = GrammarSpec(sampling.json_schema, sampling.regex, tools, MAX_CALLS)
    else:
        allowed = tuple(tool for tool in tools if tool.name == choice != "none")
        spec = GrammarSpec(sampling.json_schema, sampling.regex, allowed, 1)
    if forces_call(sampling) and not spec.tools:
        raise ConfigError(f"tool_choice={choice!r:.60} names no tool of the prompt.")
    return spec


def to_lark(
    spec: GrammarSpec, dialect: ToolCallFormat, special_id: Callable[[str], int | None], escape: Callable[[str], str]
) -> str:
    """The grammar's text.

    `special_id` returns the id of a marker that is a special token, which llguidance matches only by id. `escape`
    converts a regex to Lark's syntax.
    """

    def marker(text: str) -> str:
        return json.dumps(text) if (token := special_id(text)) is None else f"<[{token}]>"

    turns, lines = [], []
    if spec.json_schema:
        turns.append(_json(spec.json_schema, spec.spacing))
    if spec.regex:
        _check("a regex's length", len(spec.regex), MAX_PATTERN_LENGTH)
        turns.append(f"/{escape(spec.regex)}/")
    if spec.tools:
        key = "arguments" if dialect == "hermes" else "parameters"
        heads = [json.dumps(f'"{tool.name}", "{key}": ') for tool in spec.tools]
        lines.append("tool: " + " | ".join(f"{head} arguments{at}" for at, head in enumerate(heads)))
        lines += [
            f"arguments{at}: {_json(tool.parameters, spec.spacing, of_object=True)}"
            for at, tool in enumerate(spec.tools)
        ]
        lines.append(r'object: "{\"name\": " tool "}"')
        if dialect == "hermes":
            lines.append(rf'call: {marker(OPEN)} "\n" object "\n" {marker(CLOSE)}')
            turns.append(rf'call ("\n" call){{0,{spec.max_calls - 1}}}' if spec.max_calls > 1 else "call")
        else:
            turns.append("object")  # Llama 3 is trained on one call a turn
    if not turns:  # tool_choice="none": any text that contains no call
        call = rf"(?s:.*{OPEN}.*)" if dialect == "hermes" else r'(?s:\s*\{.*"(parameters|arguments)".*)'
        lines.append(f"TEXT: /(?s:.*)/ & ~/{call}/")
        thoughts = [marker(each) for each in (THINK, END_THINK) if special_id(each) is not None]
        turns.append(f"TEXT? (({' | '.join(thoughts)}) TEXT?)*" if thoughts else "TEXT?")
    return "\n".join([f"start: {' | '.join(turns)}", *lines])


def _json(text: str, spacing: str, *, of_object: bool = False) -> str:
    """A `%json` rule for the schema in `text`. With `of_object`, a schema that names no type is for an object."""
    schema = json.loads(text)
    drop_maxima_above(schema, MAX_ITEMS)
    _check_sizes(schema)
    if of_object and not schema.keys() & {"$ref", "anyOf", "oneOf", "allOf"}:
        schema.setdefault("type", "object")
    loosen(schema)
    close_objects(schema)
    # Our options replace any that the schema has. With these two, llguidance skips the keywords that it cannot enforce.
    options = _SPACING_OPTIONS[spacing] | {"lenient": True, "coerce_one_of": True}
    return "%json " + json.dumps(schema | {"x-guidance": options})


def _check(what: str, size: object, limit: int) -> None:
    if isinstance(size, int | float) and size > limit:
        raise ValueError(f"{what} is {size:,}, and the limit is {limit:,}.")


def _check_sizes(schema: object) -> None:
    """Raise `ValueError` for a schema past our limits. Every object is checked, since a `$ref` can point to any."""
    depths: dict[tuple[int, str], int] = {}
    # Each entry is a value, its depth, and the enclosing `$id` scope, against which its refs resolve.
    pending: list[tuple[object, int, int]] = [(schema, 0, 0)]
    while pending:
        node, depth, scope = pending.pop()
        if isinstance(node, dict):
            scope = id(node) if isinstance(node.get("$id", node.get("id")), str) else scope
            if isinstance(ref := node.get("$ref"), str):
                depths[scope, ref] = max(depth, depths.get((scope, ref), 1))
            for key, value in node.items():
                if key in ("minItems", "maxItems", "minProperties", "maxProperties"):
                    _check(key, value, MAX_ITEMS)
                elif key in ("properties", "required", "prefixItems") and isinstance(value, dict | list):
                    _check(f"the size of {key}", len(value), MAX_PROPERTIES)
                elif key == "pattern" and isinstance(value, str):
                    _check("a pattern's length", len(value), MAX_PATTERN_LENGTH)
                elif key == "patternProperties" and isinstance(value, dict):
                    _check("a pattern's length", max(map(len, value), default=0), MAX_PATTERN_LENGTH)
        children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
        pending += [(child, depth + 1, scope) for child in children]
    # This bounds the recursion: no path follows the same `$ref` twice, and each adds at most its own depth.
    _check("its possible depth through $refs", sum(depths.values()), MAX_DEPTH)
