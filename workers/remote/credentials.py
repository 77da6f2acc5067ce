"""A server's URL, key and headers: how they are validated, and which of their values are secrets."""

import re
from base64 import b64encode
from collections.abc import Mapping

from scaffolding.errors import ConfigError
from scaffolding.extras import needs_extra

with needs_extra("remote", "A remote worker"):
    from yarl import URL

_HEADER_NAME = re.compile(r"[A-Za-z0-9_-]+")
_FRAMING_HEADERS = {"connection", "content-length", "transfer-encoding"}


def parse_url(url: str) -> URL:
    """Parse an http(s) URL. The error does not repeat a bad URL, because it may hold a password."""
    try:
        parsed = URL(url)
        # An "@" after the host means that a password held an unescaped "/", "?" or "#", so the host is misread.
        if parsed.scheme in ("http", "https") and parsed.host and "@" not in parsed.raw_path + parsed.raw_fragment:
            return parsed
    except (TypeError, ValueError):
        pass
    raise ConfigError("A server's URL looks like http://host:8000/v1, with any password in it percent-encoded.")


def basic_auth(url: URL) -> str:
    """The value of an authorization header for the user and password in `url`."""
    return "Basic " + b64encode(f"{url.user or ''}:{url.password or ''}".encode()).decode()


def checked_headers(url: URL, api_key: str | None, extra: Mapping[str, str]) -> dict[str, str]:
    """The Authorization header and the user's `extra` headers. No error quotes a value."""
    if api_key is not None and not isinstance(api_key, str):
        raise ConfigError(f"api_key must be a string, got a {type(api_key).__name__}")
    if api_key and (url.user or url.password):
        raise ConfigError("Give either api_key or a user and password in the URL: they share one header.")
    headers = {}
    if url.user or url.password:
        headers["Authorization"] = basic_auth(url)
    elif api_key:
        headers["Authorization"] = f"Bearer {api_key.strip()}"
    headers.update(extra)
    for name, value in headers.items():
        if not (isinstance(name, str) and _HEADER_NAME.fullmatch(name)) or name.lower() in _FRAMING_HEADERS:
            raise ConfigError("A header's name is letters, digits and hyphens, and not one that frames the request.")
        if not (isinstance(value, str) and value.isascii() and value.isprintable()):
            what = "The API key" if name == "Authorization" else f"The header {name}"
            raise ConfigError(f"{what} must be one line of ASCII text.")
    return headers


def secrets_of(url: URL, api_key: str | None, headers: Mapping[str, str]) -> list[str]:
    """The values to redact if a server echoes them. The longest come first, since one may contain another."""
    possible = [
        *(value.rpartition(" ")[2] for value in headers.values()),  # This drops a scheme such as "Bearer".
        *(pair.partition("=")[2] for pair in url.raw_query_string.split("&")),
        *url.query.values(),
        url.user or "",
    ]
    # A short value, such as version=1 or the placeholder key "x", is no secret, and redacting it would garble messages.
    secrets = {value for value in possible if len(value) >= 8}
    secrets |= {value for value in ((api_key or "").strip(), url.password or "") if len(value) >= 4}
    return sorted(secrets, key=len, reverse=True)
