"""Terminal output that escapes control characters, hides credentials and survives a closed pipe."""

import json
import logging
import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from rich.console import Console

# This matches control characters other than tab and newline, Unicode line separators, bidirectional overrides and lone
# surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_USER_INFO = re.compile(r"://\S*@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*")


class OutputClosed(Exception):
    """The reader closed the pipe, as `head` does."""


def printable(text: str) -> str:
    """Replace each character that a terminal would interpret with its backslash escape."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def without_credentials(text: str) -> str:
    """Remove the user name, password and query string from each URL in `text`."""
    return _QUERY.sub(r"\1", _USER_INFO.sub("://", text))


def console_for(stream: TextIO) -> Console:
    """Return a rich console that does not interpret markup or emoji codes in strings."""
    return Console(file=stream, markup=False, emoji=False, highlight=False)


def write(stream: TextIO, text: str) -> None:
    """Write and flush, with backslash escapes for what the stream cannot encode."""
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except BrokenPipeError:
        with open(os.devnull, "w") as nowhere:  # Otherwise Python's flush at exit would fail again, and print an error.
            os.dup2(nowhere.fileno(), stream.fileno())
        raise OutputClosed from None


def say(message: str) -> None:
    """Print an escaped line without credentials on stderr. A closed stderr is ignored."""
    with suppress(OutputClosed):
        write(sys.stderr, printable(without_credentials(message)) + "\n")


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record))


@contextmanager
def logs_to_stderr() -> Iterator[None]:
    """Print the package's warnings and the memory plan through `say`, because they quote untrusted names."""
    ours, memory, handler = logging.getLogger("scaffolding"), logging.getLogger("scaffolding.memory"), _StderrHandler()
    handler.addFilter(lambda record: record.levelno >= logging.WARNING or record.name == memory.name)
    level = memory.level
    memory.setLevel(logging.INFO)
    ours.addHandler(handler)
    try:
        yield
    finally:
        ours.removeHandler(handler)
        memory.setLevel(level)


def write_json(stream: TextIO, document: object) -> None:
    """Write one line of strict JSON in ASCII, with null for NaN and the infinities."""
    write(stream, json.dumps(_finite(document), allow_nan=False) + "\n")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _finite(value: object) -> object:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
