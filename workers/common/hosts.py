"""The host of a server's URL, which decides who may be sent a key."""

from urllib.parse import urlsplit

_DEFAULT_PORTS = {"http": 80, "https": 443, "triton": 8000}


def host_of(url: str) -> str:
    """The scheme, name and port, spelled in one way. It is "" for anything but a server's URL."""
    try:
        parts = urlsplit(url)
        port = parts.port or _DEFAULT_PORTS[parts.scheme]
    except (KeyError, ValueError):
        return ""
    return f"{parts.scheme.replace('triton', 'http')}://{parts.hostname}:{port}"
