"""`file.py:name`: an object from a user's file. This runs the file, so only command-line flags may reach it."""

import sys
from difflib import get_close_matches
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from scaffolding.errors import ConfigError

_modules: dict[Path, ModuleType] = {}  # a controller and a reward from one file share its state


def names_a_file(spec: str) -> bool:
    file, _, name = spec.rpartition(":")
    in_quotes = "'" in name or '"' in name  # as in beam(step="a.py:")
    return spec.endswith(".py") or (file.endswith(".py") and not in_quotes)


def load(spec: str) -> Any:
    """What the file raises is the user's bug, and arrives as itself."""
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise ConfigError(f"Write {spec!r} as file.py:name, where name is something that the file defines.")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise ConfigError(f"There is no file {file!r}.")
    if path not in _modules:
        _modules[path] = _imported(path)
    defined = vars(_modules[path])
    if name not in defined:
        hint = "".join(f" Did you mean {close!r}?" for close in get_close_matches(name, defined, n=1))
        raise ConfigError(f"{file} does not define {name!r}.{hint}")
    return defined[name]


def _imported(path: Path) -> ModuleType:
    # The file may import its neighbours, but neither it nor they may stand in for a module that torch imports later.
    sys.path.append(str(path.parent))
    spec = spec_from_file_location(f"_scaffolding_user_{len(_modules)}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)  # dataclasses look their module up by name
    spec.loader.exec_module(module)
    return module
