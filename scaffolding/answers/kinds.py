"""What a kind of answer is, and those that are built in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from scaffolding.answers import choice, statements
from scaffolding.answers import free_text as phrases
from scaffolding.answers import tool_calls as calls
from scaffolding.answers.canonical_form import Form
from scaffolding.answers.json_values import Json
from scaffolding.answers.math import extract as formulas
from scaffolding.answers.math import normalize, symbolic
from scaffolding.errors import ConfigError
from scaffolding.types.prompt import ToolCall


@runtime_checkable
class Kind(Protocol):
    """How answers of one sort are found and compared."""

    def extract(self, text: str, /) -> str | None:
        """The answer that `text` gives, or None. A run calls this on its event loop, so it must be quick."""

    def equivalent(self, a: str, b: str, /) -> bool:
        """Whether two extracted answers are the same. A run calls this in other threads, so it may be slow."""


KindLike = str | Kind


@dataclass(frozen=True)
class BuiltinKind:
    """The order of extraction and of comparison, which the built-in kinds share. They differ in how they read."""

    from_box: Callable[[str], str | None]
    from_statement: Callable[[statements.Statement, bool], str | None]  # the flag is `cut_off`
    from_unmarked: Callable[[str], str | None]
    form: Callable[[str], Form]

    def extract(self, text: str, *, cut_off: bool = False) -> str | None:
        text = statements.without_reasoning(text)
        for box in statements.boxes(text, cut_off):
            if box.content is None:  # never closed: neither its digits nor the working before it are the answer
                text, cut_off = text[: box.start], True
            elif answer := self.from_box(box.content):
                return answer
        for statement in statements.marked(text):
            if answer := self.from_statement(statement, cut_off):
                return answer
        return None if cut_off else self.from_unmarked(text.strip())

    def equivalent(self, a: str, b: str) -> bool:
        first, second = self.form(a), self.form(b)
        if first.matches(second):
            return True
        return first.needs_algebra(second) and symbolic.equal(first.latex, second.latex)


class Calls:
    """The answer of a sample that calls tools is those calls. A reply in words is read and compared as `text` says."""

    def __init__(self, text: KindLike = "math") -> None:
        self.text = resolve(text)

    def extract(self, text: str, *, cut_off: bool = False) -> str | None:
        answer = read(self.text, text, cut_off=cut_off)
        if answer is None and (
            cut_off or isinstance(self.text, Json) or not statements.without_reasoning(text).strip()
        ):
            return None
        # If replies without an answer abstained, one stray call would outvote any number of greetings.
        return calls.IN_WORDS if answer is None or calls.is_literal(answer) else answer

    def equivalent(self, a: str, b: str) -> bool:
        return a == b if calls.is_literal(a) or calls.is_literal(b) else self.text.equivalent(a, b)

    def _of_calls(self, tool_calls: Sequence[ToolCall]) -> str | None:
        return calls.answer_of_calls(tool_calls)


_BUILTIN: dict[str, Kind] = {
    "math": BuiltinKind(formulas.from_box, formulas.from_statement, formulas.from_unmarked, normalize.form),
    "choice": BuiltinKind(choice.from_box, choice.from_statement, choice.from_unmarked, choice.form),
    "text": BuiltinKind(phrases.from_box, phrases.from_statement, phrases.from_unmarked, phrases.form),
    "json": Json(),
}


def resolve(kind: KindLike) -> Kind:
    """The kind that a user's `kind` argument stands for."""
    if isinstance(kind, str):
        if kind in _BUILTIN:
            return _BUILTIN[kind]
        if kind.startswith("json:"):
            return Json(kind.removeprefix("json:"))
    elif isinstance(kind, type):
        raise ConfigError(f"`kind` is the class {kind.__name__}; pass an instance of it, or one of {_NAMES}.")
    elif isinstance(kind, Kind) and callable(kind.extract) and callable(kind.equivalent):
        return kind
    raise ConfigError(f"Unknown kind {kind!r}. Use {_NAMES}, or an object with `extract` and `equivalent` methods.")


_NAMES = ", ".join(f'"{name}"' for name in (*_BUILTIN, "json:FIELD"))


def read_calls(kind: Kind, tool_calls: Sequence[ToolCall]) -> str | None:
    """The answer of a turn that ended in calls. To any kind but `Calls`, it has yet to give one."""
    return kind._of_calls(tool_calls) if tool_calls and isinstance(kind, Calls) else None


def read(kind: Kind, text: str, *, cut_off: bool) -> str | None:
    """A sample's answer. If the sample was `cut_off`, a built-in kind takes only an answer stated in full."""
    if isinstance(kind, (BuiltinKind, Json, Calls)):
        return kind.extract(text, cut_off=cut_off)
    answer = kind.extract(text)
    if answer is not None and not isinstance(answer, str):
        raise ConfigError(f"{type(kind).__name__}.extract must return a string or None, not {type(answer).__name__}.")
    return answer
