"""Resolves and binds the server's address, and refuses a public one without authentication."""

import ipaddress
import os
import socket
from typing import Any, NamedTuple

from scaffolding.errors import ConfigError

KEY_VARIABLE = "SCAFFOLDING_SERVE_KEY"  # This differs from SCAFFOLDING_API_KEY, which is sent to remote workers.


class BindAddress(NamedTuple):
    family: socket.AddressFamily
    sockaddr: tuple[Any, ...]


def resolve(host: str, port: int, *, may_expose: bool) -> BindAddress:
    """Return the address to bind, preferring IPv4.

    The loopback check uses the resolved address, because a host name may resolve to anything.
    """
    if not 0 <= port <= 65535:
        raise ConfigError(f"--port must be from 0 to 65535, got {port}")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot resolve --host {host!r:.80}: {error}") from None
    family, *_, sockaddr = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if not (may_expose or ipaddress.ip_address(sockaddr[0]).is_loopback):
        raise ConfigError(
            f"Other machines can reach --host {host}: set {KEY_VARIABLE} or --api-key, or pass --no-auth to let "
            "anyone in."
        )
    return BindAddress(family, sockaddr)


def bind(address: BindAddress) -> socket.socket:
    """Bind a socket without listening.

    A port in use is then reported before any model loads, and clients are refused until the server is ready.
    """
    bound = socket.socket(address.family)
    try:
        if os.name == "posix":  # On Windows, SO_REUSEADDR would let two servers share the port.
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address.sockaddr)
    except OSError as error:
        bound.close()
        host, port = address.sockaddr[:2]
        raise ConfigError(f"Cannot listen on {host}, port {port}: {error.strerror}. Change --host or --port.") from None
    return bound


def base_url(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
