"""Checks of the arguments that several methods take."""

from scaffolding.errors import ConfigError


def check_number(name: str, value: object, *, zero: bool = False) -> None:
    # The upper bound also keeps out whole numbers that no float can hold.
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e300 or not (value or zero):
        raise ConfigError(f"{name} must be a finite number {'of at least' if zero else 'above'} 0, got {value!r:.60}")


def check_share(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 1:
        raise ConfigError(f"{name} must be a share above 0 and at most 1, such as 0.9; got {value!r:.60}")


def check_role_name(name: str, value: object) -> None:
    if not (isinstance(value, str) and value):
        raise ConfigError(f"{name} must be the name of a role, got {value!r:.60}")


def check_marker(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, str) and value):
        raise ConfigError(f"{name} must be a marker or None, got {value!r:.60}")
