"""A missing optional dependency as an error that says what to install."""

from collections.abc import Iterator
from contextlib import contextmanager

from scaffolding.errors import ConfigError


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Wrap the imports of an extra's packages in this."""
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f'in a clone of Scaffolding, run pip install ".[{extra}]"'
        raise ConfigError(f"{feature} needs {error.name}, from the extra '{extra}': {advice}") from error
