"""A checkpoint as transformers must see it: a temporary folder of links, so that the user's own is never changed."""

import atexit
import json
import shutil
import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from scaffolding.errors import ConfigError

_TEXT_FILES = ["*config.json", "*.index.json", "*token*.json", "chat_template.*", "vocab.*", "merges.txt"]


def view(folder: Path, changed: Mapping[str, bytes | None]) -> Path:
    """`folder` with other contents for the files in `changed`, or without them for None. It lasts until exit."""
    if not changed:
        return folder
    return _linked(folder.absolute(), frozenset(path.name for path in folder.iterdir()), frozenset(changed.items()))


def in_utf8(folder: Path) -> Path:
    """Windows' tools save text in UTF-16 or with a byte order mark.

    transformers fails on such JSON, and reads a chat template's mark as the first character of every prompt.
    """
    paths = {path for pattern in _TEXT_FILES for path in folder.glob(pattern) if path.is_file()}
    return view(folder, {path.name: data for path in paths if (data := _recoded(path)) is not None})


def _recoded(path: Path) -> bytes | None:
    """None if it needs no change. A fault is raised here, where its message can name the user's own file."""
    try:
        with path.open("rb") as file:
            start = file.read(4)
            if (encoding := json.detect_encoding(start)) == "utf-8":
                return None
            text = (start + file.read()).decode(encoding)
        if path.suffix == ".json":
            json.loads(text)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read {path}: {error}") from error
    return text.encode()


@cache
def _linked(folder: Path, names: frozenset[str], changed: frozenset[tuple[str, bytes | None]]) -> Path:
    made, contents = Path(tempfile.mkdtemp(prefix="scaffolding-")), dict(changed)
    atexit.register(shutil.rmtree, made, ignore_errors=True)
    for name in names:
        if name not in contents:
            (made / name).symlink_to(folder / name)
        elif (data := contents[name]) is not None:
            (made / name).write_bytes(data)
    return made
