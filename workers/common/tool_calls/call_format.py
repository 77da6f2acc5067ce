"""`CallFormat`: one family's way of writing tool calls. The parser and the grammar of a forced call both follow it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from string import Template
from typing import Any, NamedTuple, TypeAlias

from scaffolding.types.prompt import ToolCall

Schemas: TypeAlias = Mapping[str, Any]  # the JSON schema of each tool's parameters, by the tool's name


class TaggedArguments(NamedTuple):
    """Arguments written one after another between tags. A string is bare text, and any other value is JSON."""

    before_key: str
    before_value: str
    after_value: str


class DelimitedArguments(NamedTuple):
    """Arguments written like JSON, but with bare keys in sorted order, and with unescaped strings."""

    string_delimiter: str


class Unmarked(NamedTuple):
    """Text that may begin a call although no opener came before it."""

    start: str
    pattern: str  # a regex for the final texts that hold such a call, which tool_choice="none" forbids
    # Takes the bytes from `start` on, and whether the final text is still blank. None asks for more bytes.
    begins_call: Callable[[bytes, bool, Schemas], bool | None]


@dataclass(frozen=True, eq=False)
class CallFormat:
    # How a model is trained to write calls.
    layouts: tuple[str, ...]  # the ways to write one call, with $name, $arguments and perhaps $id
    separator: str | None  # between two calls; None if a turn has only one
    # How calls are read. A call's body is what stands between its opener and its closer.
    openers: tuple[str, ...]
    read: Callable[[str, Schemas], list[ToolCall]]  # It never raises: a model is told of its malformed calls.

    before_calls: str = ""
    after_calls: str = ""
    id_layout: str = ""  # what stands for $id in a layout, if the model writes an id
    arguments: TaggedArguments | DelimitedArguments | None = None  # None is a JSON object
    # Where calls are messages of their own, what starts a message after the thought's.
    message_start: str = ""

    closers: tuple[str, ...] = ()
    first_openers: tuple[str, ...] = ()  # These count only as the turn's first bytes.
    unmarked: Unmarked | None = None
    ends_with_json: bool = False  # A body also ends where its first JSON object does.
    list_marks: str = ""  # the punctuation after a call, past which a JSON object is another call
    turn_enders: tuple[str, ...] = ()  # A model writes these to wait for its results.
    inner_markers: tuple[str, ...] = ()  # the other parts of a body that may be special tokens
    # Takes more of a body, and whether it began inside a value. Tells whether it ends inside one. None is JSON's rule.
    ends_in_value: Callable[[bytes, bool], bool] | None = None

    @property
    def markers(self) -> tuple[str, ...]:
        """The texts that the parser must see even where they are special tokens."""
        return (*self.openers, *self.closers, *self.turn_enders, *self.inner_markers)

    def write(self, name: str, arguments: str, call_id: str = "") -> str:
        """One call. `arguments` are in the format's own syntax."""
        written_id = Template(self.id_layout).substitute(id=call_id) if call_id else ""
        return Template(self.layouts[0]).substitute(name=name, arguments=arguments, id=written_id)
