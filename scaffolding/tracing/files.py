"""Where a trace may be written, and writing it."""

import os
import secrets
from pathlib import Path

from scaffolding.errors import ConfigError


def checked_path(path: str | os.PathLike[str]) -> Path:
    """The file that `path` names, links followed, once it is known that a trace can be written there."""
    name = os.fspath(path)
    if not name.lower().endswith((".html", ".json")):
        raise ConfigError(f"A trace is written to a file that ends in .html or .json, got {name!r}.")
    try:
        target = Path(os.path.realpath(os.path.expanduser(name)))
        if not target.parent.is_dir():
            raise ConfigError(f"Cannot write the trace to {name}: its folder does not exist.")
        if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
            raise ConfigError(f"Cannot write the trace to {name}: it exists, and is not a writable file.")
        probe = _beside(target)
        probe.touch()
        probe.unlink()
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot write the trace to {name}: {getattr(error, 'strerror', error)}.") from None
    return target


def write_whole(target: Path, text: str) -> None:
    """A full disk or a kill leaves an earlier file as it was."""
    partial = _beside(target)
    try:
        partial.write_bytes(text.encode())  # no newline is translated: the page's policy holds hashes of its parts
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _beside(target: Path) -> Path:
    return target.with_name(f".trace-{secrets.token_hex(6)}.tmp")
