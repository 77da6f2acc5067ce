"""Loads an object from a `file.py:name` spec. This runs the file, so never pass it text from a client."""

import sys
from difflib import get_close_matches
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from scaffolding.errors import ConfigError

# Each file is imported once, so a controller and a reward from it share its state.
_modules: dict[Path, ModuleType] = {}


def names_a_file(spec: str) -> bool:
    file, _, name = spec.rpartition(":")
    # A controller spec can hold ".py:" inside a string, as in beam(step="a.py:").
    in_quotes = "'" in name or '"' in name
    return spec.endswith(".py") or (file.endswith(".py") and not in_quotes)


def load(spec: str) -> Any:
    """Return the named object. An exception from the user's file propagates unchanged, with its traceback."""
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
    # The file may import its neighbours. Its folder goes last in the path, so that nothing in it shadows a module that
    # torch imports later.
    sys.path.append(str(path.parent))
    spec = spec_from_file_location(f"_scaffolding_user_{len(_modules)}", path)
    assert spec and spec.loader
    # The module must be in `sys.modules`, because dataclasses look their module up by name.
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
