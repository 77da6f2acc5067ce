"""Where the server listens, and whether it may."""

import ipaddress
import os
import socket
from typing import Any, NamedTuple

from scaffolding.errors import ConfigError

KEY_VARIABLE = "SCAFFOLDING_SERVE_KEY"  # not SCAFFOLDING_API_KEY, which is sent to remote workers


class Address(NamedTuple):
    family: socket.AddressFamily
    where: tuple[Any, ...]


def resolve(host: str, port: int, *, may_expose: bool) -> Address:
    """The one address to bind. The rule is checked on it, not on the name, which may resolve to anything."""
    if not 0 <= port <= 65535:
        raise ConfigError(f"--port must be from 0 to 65535, got {port}")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot resolve --host {host!r:.80}: {error}") from None
    family, *_, where = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if not (may_expose or ipaddress.ip_address(where[0]).is_loopback):
        raise ConfigError(
            f"Other machines can reach --host {host}: set {KEY_VARIABLE} or --api-key, or pass --no-auth to let "
            "anyone in."
        )
    return Address(family, where)


def bind(address: Address) -> socket.socket:
    """Bound but not listening, so that a port in use shows before a model loads, and clients are refused till then."""
    bound = socket.socket(address.family)
    try:
        if os.name == "posix":  # on Windows, this would let two servers share the port
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address.where)
    except OSError as error:
        bound.close()
        host, port = address.where[:2]
        raise ConfigError(f"Cannot listen on {host}, port {port}: {error.strerror}. Change --host or --port.") from None
    return bound


def base_url(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
