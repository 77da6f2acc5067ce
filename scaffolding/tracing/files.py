"""Checks the path of a trace file before a run starts, and writes the file atomically."""

import os
import secrets
from pathlib import Path

from scaffolding.errors import ConfigError


def writable_trace_path(path: str | os.PathLike[str]) -> Path:
    """Resolve `path` and its symlinks. Raises `ConfigError` unless a trace can be written there."""
    name = os.fspath(path)
    if not name.lower().endswith((".html", ".json")):
        raise ConfigError(f"A trace is written to a file that ends in .html or .json, got {name!r}.")
    try:
        target = Path(os.path.realpath(os.path.expanduser(name)))
        if not target.parent.is_dir():
            raise ConfigError(f"Cannot write the trace to {name}: its folder does not exist.")
        if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
            raise ConfigError(f"Cannot write the trace to {name}: it exists, and is not a writable file.")
        probe = _temporary_sibling(target)
        probe.touch()
        probe.unlink()
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot write the trace to {name}: {getattr(error, 'strerror', error)}.") from None
    return target


def write_atomically(target: Path, text: str) -> None:
    """Write to a temporary file and rename it, so that a full disk or a kill leaves an existing file intact."""
    partial = _temporary_sibling(target)
    try:
        # Bytes are written so that newlines are not translated, which would break the page's Content Security Policy
        # hashes.
        partial.write_bytes(text.encode())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _temporary_sibling(target: Path) -> Path:
    return target.with_name(f".trace-{secrets.token_hex(6)}.tmp")
