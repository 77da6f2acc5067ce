"""Builds the grammar for a task's JSON schema, regex or tool choice, in llguidance's dialect of Lark."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from scaffolding.errors import ConfigError
from scaffolding.reasoning.formats import ThoughtFormat
from scaffolding.types.prompt import ToolSpec
from scaffolding.types.sampling import forces_call
from scaffolding.types.tasks import GenerateTask
from scaffolding.workers.common.tool_calls.call_format import CallFormat, TaggedArguments
from scaffolding.workers.engine.structured.arguments import DelimitedGrammar, TaggedGrammar
from scaffolding.workers.engine.structured.lark import Lark, SpecialTokens, escape, literal, regex, without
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

_BLANKS = r"/[ \t\r\n]{1,8}/"  # beside a thought's tags
_NO_LEADING_BLANK = r"/([^\s\x1c-\x1f](?s:.*))?/"  # Whitespace after a thought is markup, so no regex can match it.


@dataclass(frozen=True)
class GrammarSpec:
    """Everything that determines a task's grammar. It is the key in the cache of compiled grammars."""

    json_schema: str | None
    regex: str | None
    tools: tuple[ToolSpec, ...]  # the tools that may be called; without a schema or a regex, a call is required
    max_calls: int
    spacing: str = SPACINGS[0]
    thought: ThoughtFormat | None = None  # that of the thought which the turn has, or may have
    # Where the grammar begins. From the turn's start, it also takes a thought's opener, and ends there.
    begins_at: Literal["final text", "turn", "closer"] = "final text"
    blanks_open: bool = False  # Whitespace may come before the opener. A model that writes some then has to think.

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
        spec = GrammarSpec(
            sampling.json_schema, sampling.regex, tools, MAX_CALLS if sampling.parallel_tool_calls else 1
        )
    else:
        allowed = tuple(tool for tool in tools if tool.name == choice != "none")
        spec = GrammarSpec(sampling.json_schema, sampling.regex, allowed, 1)
    if forces_call(sampling) and not spec.tools:
        raise ConfigError(f"tool_choice={choice!r:.60} names no tool of the prompt.")
    return spec


def to_lark(spec: GrammarSpec, call_format: CallFormat, special_tokens: SpecialTokens) -> str:
    """The grammar's text."""
    lark, thought = Lark(special_tokens), spec.thought
    answers = []
    if spec.json_schema:
        answers.append(_json(lark, _steering(spec.json_schema), spec.spacing))
    if spec.regex:
        _check("a regex's length", len(spec.regex), MAX_PATTERN_LENGTH)
        answers.append(lark.terminal(regex(spec.regex) + (f" & {_NO_LEADING_BLANK}" if thought else "")))
    calls = [_calls(lark, spec, call_format)] if spec.tools else []
    if not (answers or calls):  # tool_choice="none"
        answers.append(_text_without_calls(lark, call_format))
    if thought is None or spec.begins_at == "final text":
        return lark.text(" | ".join(answers + calls))

    blanks = f"{lark.terminal(_BLANKS)}?"
    messages, finals = (calls, answers) if call_format.message_start else ([], answers + calls)
    if spec.begins_at == "closer":
        turns = [f"{lark.markup(thought.header)} {blanks} {each}" for each in finals]
        turns += [f"{lark.markup(call_format.message_start)} {each}" for each in messages]
        return lark.text(f"{lark.markup(thought.closer)} {lark.rule(*turns)}")
    # The prompt has written the part of a header that starts a message, so a turn without a thought has only the rest.
    header = max((tag for tag in thought.tags if thought.header.endswith(tag)), key=len, default="")
    lead = f"({blanks} {lark.markup(header)} {blanks})?" if header else ""
    opener = f"{blanks if spec.blanks_open else ''} {lark.markup(thought.opener)}"
    turns = [opener, *messages, *(f"{lead} {each}" for each in finals)]
    return lark.text(" | ".join(turns))


def _calls(lark: Lark, spec: GrammarSpec, call_format: CallFormat) -> str:
    before_id, _, after_id = call_format.id_layout.partition("$id")
    call_id = f"({lark.markup(before_id)} /[A-Za-z0-9]{{9}}/ {lark.markup(after_id)})?" if before_id else ""
    calls = []
    for tool in spec.tools:
        fields = {"$name": literal(tool.name), "$id": call_id, "$arguments": _arguments(lark, tool, spec, call_format)}
        for layout in call_format.layouts:
            parts = re.split(r"(\$[a-z]+)", layout)
            calls.append(" ".join(fields[part] if part in fields else lark.markup(part) for part in parts))
    call, more = lark.rule(*calls), ""
    if call_format.separator is not None and spec.max_calls > 1:
        more = f"({lark.markup(call_format.separator)} {call}){{0,{spec.max_calls - 1}}}"
    return lark.rule(f"{lark.markup(call_format.before_calls)} {call} {more} {lark.markup(call_format.after_calls)}")


def _arguments(lark: Lark, tool: ToolSpec, spec: GrammarSpec, call_format: CallFormat) -> str:
    schema, syntax = _steering(tool.parameters, of_object=True), call_format.arguments
    if syntax is None:
        return _json(lark, schema, spec.spacing)
    if isinstance(syntax, TaggedArguments):
        return TaggedGrammar(lark, schema, lambda each: _json(lark, each, spec.spacing)).rule(syntax)
    return DelimitedGrammar(lark, schema, lambda each: _json(lark, each, spec.spacing)).rule(syntax)


def _text_without_calls(lark: Lark, call_format: CallFormat) -> str:
    calls = [f"{escape(opener)}.*" for opener in call_format.first_openers]
    calls += [call_format.unmarked.pattern] if call_format.unmarked else []
    parts = ["/(?s:.*)/", without(*call_format.openers), *("~" + regex(f"(?s:{call})") for call in calls)]
    return f"{lark.terminal(' & '.join(parts))}?"


def _steering(text: str, *, of_object: bool = False) -> dict[str, Any]:
    """The schema in `text`, as llguidance takes it. With `of_object`, one that names no type is for an object."""
    schema: dict[str, Any] = json.loads(text)
    drop_maxima_above(schema, MAX_ITEMS)
    _check_sizes(schema)
    if of_object and not schema.keys() & {"$ref", "anyOf", "oneOf", "allOf"}:
        schema.setdefault("type", "object")
    loosen(schema)
    close_objects(schema)
    return schema


def _json(lark: Lark, schema: dict[str, Any], spacing: str) -> str:
    # Our options replace any that the schema has. With these two, llguidance skips the keywords that it cannot enforce.
    options = _SPACING_OPTIONS[spacing] | {"lenient": True, "coerce_one_of": True}
    return lark.rule("%json " + json.dumps(schema | {"x-guidance": options}))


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
