"""Shows transformers a checkpoint with some files replaced or hidden, without changing the user's folder.

The view is a temporary folder of symbolic links, which is removed when the process exits.
"""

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
    """Return a view of `folder` in which each file in `changed` has the given contents, or is hidden for None."""
    if not changed:
        return folder
    return _symlink_folder(
        folder.absolute(), frozenset(path.name for path in folder.iterdir()), frozenset(changed.items())
    )


def in_utf8(folder: Path) -> Path:
    """Return a view in which text files that were saved in UTF-16 or with a byte order mark are plain UTF-8.

    Windows tools save files that way. transformers fails on such JSON, and would put a chat template's byte order mark
    at the start of every prompt.
    """
    paths = {path for pattern in _TEXT_FILES for path in folder.glob(pattern) if path.is_file()}
    return view(folder, {path.name: data for path in paths if (data := _as_utf8(path)) is not None})


def _as_utf8(path: Path) -> bytes | None:
    """The file re-encoded, or None if it is already plain UTF-8.

    Broken JSON is reported here, because a later error would name the temporary copy and not the user's file.
    """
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
def _symlink_folder(folder: Path, names: frozenset[str], changed: frozenset[tuple[str, bytes | None]]) -> Path:
    temporary, contents = Path(tempfile.mkdtemp(prefix="scaffolding-")), dict(changed)
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    for name in names:
        if name not in contents:
            (temporary / name).symlink_to(folder / name)
        elif (data := contents[name]) is not None:
            (temporary / name).write_bytes(data)
    return temporary
