"""The grammar of a call's arguments in the formats that do not write them as JSON.

Like the JSON grammar, it only steers the model. The runtime checks each finished call against its tool's parameters.
"""

import json
import math
from collections.abc import Callable
from typing import Any, TypeAlias

from scaffolding.workers.common.tool_calls.call_format import DelimitedArguments, TaggedArguments
from scaffolding.workers.common.tool_calls.schemas import (
    JSON_TYPES,
    alternatives,
    member_schema,
    other_members_schema,
)
from scaffolding.workers.engine.structured.lark import Lark, escape, literal, regex, without
from scaffolding.workers.engine.structured.schema import has_room

Schema: TypeAlias = dict[str, Any]

_MAX_COUNTED = 200  # characters of a bare string. Each count multiplies the lexer's states, of which there is a limit.
_DATE = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": r"[\w+-]+(\.[\w+-]+)*@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
# Many templates print these values, and so teach Python's spelling.
_WORDS = {True: ("true", "True"), False: ("false", "False"), None: ("null", "None")}


class _Arguments:
    """`root` is the tool's schema. `json_rule` gives the rule for JSON that fits a schema."""

    def __init__(self, lark: Lark, root: Schema, json_rule: Callable[[Schema], str]) -> None:
        self._lark, self._root, self._json_rule = lark, root, json_rule

    def _branches(self, schema: object) -> list[Schema]:
        return list(filter(has_room, alternatives(schema, self._root)))

    def _objects(self) -> list[Schema]:
        return [each for each in alternatives(self._root, self._root) if each.get("type") in ("object", None)]

    def _json(self, branch: Schema) -> str:
        if '"$ref": "#' not in (text := json.dumps(branch)):
            return self._json_rule(branch)
        # The branch becomes a schema of its own, so the one that its references point into moves inside it.
        both = f'{{"allOf": [{text}], "$defs": {{"root": {json.dumps(self._root)}}}}}'
        return self._json_rule(json.loads(both.replace('"$ref": "#', '"$ref": "#/$defs/root')))

    def _string(self, branch: Schema, closer: str, end: str) -> str:
        """A string that holds no `closer`, followed by the markup `end`, which does."""
        parts = list(self._lark.special_tokens.split(end))
        # The lexer cannot give back what it took for a part of the string, so the closing text is in the terminal.
        count = next((at for at, part in enumerate(parts) if isinstance(part, int)), len(parts))
        closing = "".join(map(str, parts[:count]))
        if "enum" in branch:
            text = " | ".join(map(literal, branch["enum"]))
        else:
            least, most = min(branch.get("minLength", 0), _MAX_COUNTED), branch.get("maxLength", math.inf)
            patterns = [f"(?s:.{{{least},{most if most <= _MAX_COUNTED else ''}}})"]
            patterns += [_whole(branch["pattern"])] if "pattern" in branch else []
            patterns += [_FORMATS[branch["format"]]] if branch.get("format") in _FORMATS else []
            text = " & ".join([*(regex(each, "dw") for each in patterns), without(closer)])
        terminal = self._lark.terminal(f"({text}) {literal(closing) if closing else ''}")
        return f"{terminal} {self._lark.markup(end.removeprefix(closing))}"

    def _members(self, branch: Schema, member: Callable[[str, object], str], separator: str, *, sort: bool) -> str:
        """The members of an object. `member` takes the expression of a key, and the schema of its value."""
        lark, required = self._lark, branch.get("required", [])
        keys = list(dict.fromkeys([*branch.get("properties", ()), *required]))
        keys = sorted(keys, key=str.lower) if sort else keys
        # `first` matches the members from some key on, and `rest` matches them if one has come before.
        first = rest = ""
        least, most = (0, None) if keys else (branch.get("minProperties", 0), branch.get("maxProperties"))
        if most != 0 and (other_key := self._other_key(branch, keys)):
            other = lark.rule(member(other_key, other_members_schema(branch)))
            rest = lark.rule(_repeated(f"{separator} {other}", least, most, written=1))
            first = lark.rule(f"{other} {rest}", *([] if least else [""]))
        for key in reversed(keys):
            if not self._branches(schema := member_schema(branch, key)):
                continue
            one = lark.rule(member(literal(key), schema))
            first = lark.rule(f"{one} {rest}", *([] if key in required else [first]))
            rest = lark.rule(f"({separator} {one}){'' if key in required else '?'} {rest}") if separator else first
        return first

    def _other_key(self, branch: Schema, listed: list[str]) -> str:
        """A terminal for the keys that an object takes without listing them, or "" if there are none."""
        patterns, others = branch.get("patternProperties"), branch.get("additionalProperties", not listed)
        if others is False and not patterns:
            return ""
        parts = [regex(r'[^\s<>{}\[\],:"]([^\n<>{}\[\],:"]*[^\s<>{}\[\],:"])?')]
        parts += [regex("|".join(map(_whole, patterns)))] if patterns and others is False else []
        parts += ["~" + regex("|".join(map(escape, listed)))] if listed else []
        return self._lark.terminal(" & ".join(parts))


class TaggedGrammar(_Arguments):
    def rule(self, tags: TaggedArguments) -> str:
        lark = self._lark

        def member(key: str, schema: object) -> str:
            value = lark.rule(*(self._value(each, tags.after_value) for each in self._branches(schema)))
            return f"{lark.markup(tags.before_key)} {key} {lark.markup(tags.before_value)} {value}"

        return lark.rule(*(self._members(each, member, "", sort=False) for each in self._objects()))

    def _value(self, branch: Schema, end: str) -> str:
        if branch.get("type") in ("string", None):
            return self._string(branch, end.strip(), end)
        return f"({_words(branch) or self._json(branch)}) {self._lark.markup(end)}"


class DelimitedGrammar(_Arguments):
    def rule(self, syntax: DelimitedArguments) -> str:
        self._delimiter = syntax.string_delimiter
        self._rules: dict[str, str] = {}  # by their schemas, which may refer to themselves
        return self._lark.rule(*(self._object(each) for each in self._objects()))

    def _value(self, schema: object) -> str:
        if (key := json.dumps(schema)) not in self._rules:
            self._rules[key] = self._lark.reserve()
            branches = self._branches(schema)
            branches = branches if all(branches) else [{"type": name} for name in JSON_TYPES.values()]
            self._lark.define(self._rules[key], self._lark.rule(*map(self._typed, branches)))
        return self._rules[key]

    def _typed(self, branch: Schema) -> str:
        kind = branch["type"]
        if kind == "string":
            return f"{self._lark.markup(self._delimiter)} {self._string(branch, self._delimiter, self._delimiter)}"
        if kind not in ("object", "array"):
            return _words(branch) or self._json(branch)
        write = self._object if kind == "object" else self._array
        return " | ".join(map(write, map(_only, branch["enum"]) if "enum" in branch else [branch]))

    def _object(self, branch: Schema) -> str:
        members = self._members(branch, lambda key, schema: f'{key} ":" {self._value(schema)}', '","', sort=True)
        return f'"{{" {members} "}}"'

    def _array(self, branch: Schema) -> str:
        leading, items = branch.get("prefixItems", []), branch.get("items", True)
        if isinstance(items, list):  # the older spelling of a tuple
            leading, items = items, branch.get("additionalItems", True)
        least, most = branch.get("minItems", 0), branch.get("maxItems") if items is not False else len(leading)
        leading = leading[:most]
        rest = ""  # the items from some index on, each after a comma unless it is the first
        if most is None or most > len(leading):
            item = self._value(items)
            rest = _repeated(f'"," {item}', least, most, written=max(1, len(leading)))
            rest = rest if leading else f"({item} {rest}){'' if least else '?'}"
        for at, schema in reversed(list(enumerate(leading))):
            comma = '","' if at else ""
            rest = self._lark.rule(f"({comma} {self._value(schema)} {rest}){'' if at < least else '?'}")
        return f'"[" {rest} "]"'


def _repeated(expression: str, least: int, most: int | None, *, written: int) -> str:
    """The repeats that bring a count from `written` to between `least` and `most`."""
    if most == written:
        return ""
    return f"({expression}){{{max(0, least - written)},{'' if most is None else most - written}}}"


def _words(branch: Schema) -> str:
    """An expression for a boolean or null, or "" for another type."""
    values = {"boolean": branch.get("enum", [True, False]), "null": [None]}.get(branch["type"], [])
    return " | ".join(literal(word) for value in values for word in _WORDS[value])


def _only(value: dict[str, object] | list[object]) -> Schema:
    """A schema that only this object or array fits."""
    if isinstance(value, dict):
        properties = {key: {"const": each} for key, each in value.items()}
        return {"properties": properties, "required": list(value), "additionalProperties": False}
    return {"prefixItems": [{"const": each} for each in value], "minItems": len(value), "items": False}


def _whole(pattern: str) -> str:
    """A regex for the whole of a string in which a schema's `pattern` is found."""
    ends = pattern.endswith("$") and not pattern.endswith(r"\$")
    before, after = "" if pattern.startswith("^") else "(?s:.*)", "" if ends else "(?s:.*)"
    return f"{before}({pattern.removeprefix('^').removesuffix('$' if ends else '')}){after}"
