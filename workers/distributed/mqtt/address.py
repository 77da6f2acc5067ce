"""Parses a fleet's URL and the SCAFFOLDING_MQTT_* variables into a broker's address, credentials and TLS context."""

import os
import re
import ssl
from dataclasses import dataclass, field
from typing import NoReturn
from urllib.parse import parse_qsl, unquote, urlsplit

from scaffolding.errors import ConfigError
from scaffolding.types.base import check_seconds

USERNAME = "SCAFFOLDING_MQTT_USERNAME"
PASSWORD = "SCAFFOLDING_MQTT_PASSWORD"
CA_FILE = "SCAFFOLDING_MQTT_CA_FILE"
CERT_FILE = "SCAFFOLDING_MQTT_CERT_FILE"
KEY_FILE = "SCAFFOLDING_MQTT_KEY_FILE"

WAIT = 30.0  # The default seconds to wait for the broker, and then for a member.

_PORTS = {"mqtt": 1883, "mqtts": 8883}
_FLEET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_HOST = re.compile(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?|[0-9a-f:.]*:[0-9a-f:.]*", re.ASCII)
_TIMEOUT_NAMES = ("wait", "silence")
_MAX_CREDENTIAL_BYTES = 65_535  # MQTT stores their lengths in two bytes.
# Errors quote no part of a bad URL, because one stray character can move the password into any part of it.
_URL_HELP = "Write a fleet as mqtt://HOST[:PORT]/FLEET, or mqtts:// for TLS"


@dataclass(frozen=True)
class BrokerAddress:
    name: str  # The URL without credentials or query, which is safe to show.
    host: str
    port: int
    fleet: str
    timeouts: dict[str, float]  # The `wait` and `silence` in the URL's query, in seconds.
    username: str | None = field(repr=False)
    password: str | None = field(repr=False)
    tls: ssl.SSLContext | None = field(repr=False)


def parse_address(url: str) -> BrokerAddress:
    """Parse a fleet's URL. Credentials that it omits, and the TLS files, come from the environment."""
    if not isinstance(url, str) or not url.isprintable() or " " in url:
        raise ConfigError(f"{_URL_HELP}, with no space in it.")
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        port = 0
    if port == 0 or "@" in parts.path + parts.query or "@" in parts.fragment:
        raise ConfigError(
            f"{_URL_HELP}. A port is from 1 to 65535, and a password's / ? # [ ] must be percent-encoded."
        )
    if parts.scheme not in _PORTS or not _HOST.fullmatch(host := parts.hostname or ""):
        raise ConfigError(f"{_URL_HELP}.")
    if "#" in url or not _FLEET.fullmatch(fleet := parts.path.removeprefix("/")):
        raise ConfigError(
            f"{_URL_HELP}. A fleet's name is 1 to 64 letters, digits, '.', '_' or '-', "
            "and starts with a letter or a digit."
        )
    username, password = _credentials(parts.username, parts.password)
    return BrokerAddress(
        name=f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}/{fleet}",
        host=host,
        port=port or _PORTS[parts.scheme],
        fleet=fleet,
        timeouts=_parse_timeouts(parts.query),
        username=username,
        password=password,
        tls=_tls() if parts.scheme == "mqtts" else None,
    )


def _parse_timeouts(query: str) -> dict[str, float]:
    timeouts = {}
    for name, value in parse_qsl(query, keep_blank_values=True):
        if name not in _TIMEOUT_NAMES:
            raise ConfigError("The query of a fleet's URL takes only wait=SECONDS and silence=SECONDS.")
        try:
            timeouts[name] = check_seconds(name, float(value))
        except ValueError:
            raise ConfigError(f"{name}= in a fleet's URL must be a positive number of seconds.") from None
    return timeouts


def _credentials(username: str | None, password: str | None) -> tuple[str | None, str | None]:
    username = unquote(username, errors="surrogateescape") if username else os.environ.get(USERNAME) or None
    password = unquote(password, errors="surrogateescape") if password else os.environ.get(PASSWORD) or None
    if password and not username:
        raise ConfigError(f"The broker's password needs a username: set {USERNAME}, or write mqtt://USER@HOST/FLEET.")
    for text in filter(None, (username, password)):
        if not text.isprintable() or len(text.encode()) > _MAX_CREDENTIAL_BYTES:
            raise ConfigError("The broker's username and password must be printable UTF-8, of at most 65,535 bytes.")
    return username, password


def _tls() -> ssl.SSLContext:
    authority, certificate, key = map(_file, (CA_FILE, CERT_FILE, KEY_FILE))
    try:
        context = ssl.create_default_context(cafile=authority)
    except OSError as error:
        raise ConfigError(f"{CA_FILE} must name a file of PEM certificates: {error}") from None
    if key and not certificate:
        raise ConfigError(f"{KEY_FILE} is set, but not {CERT_FILE}.")
    if certificate:
        try:
            context.load_cert_chain(certificate, key, password=_refuse_passphrase)
        except OSError as error:
            raise ConfigError(f"{CERT_FILE} and {KEY_FILE} must name a PEM certificate and its key: {error}") from None
    return context


def _file(variable: str) -> str | None:
    if not (value := os.environ.get(variable)):
        return None
    # The error omits the value, because the user may have pasted the key itself.
    if not os.path.isfile(path := os.path.expanduser(value)):
        raise ConfigError(f"{variable} names no file.")
    return path


def _refuse_passphrase() -> NoReturn:
    """Without this callback OpenSSL would prompt at the terminal, and a service would hang."""
    raise ConfigError(f"The key in {KEY_FILE} is encrypted: give one without a passphrase.")
