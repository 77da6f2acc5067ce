"""HTTP/1.1 exchanges on aiohttp's connector and parser, without its `ClientSession`.

A session builds each request anew, for cookies, redirects and forms that we do not use, and that costs about as much
as all else that we do for a sample. Here a route's head is written once. Pooling, TLS, proxies and parsing stay
aiohttp's; this is the only module that touches its `Connection.protocol`.
"""

import asyncio
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass
from ipaddress import ip_address
from urllib.request import getproxies, proxy_bypass

from scaffolding.errors import ConfigError
from scaffolding.extras import needs_extra

with needs_extra("remote", "A remote worker"):
    import aiohttp
    from aiohttp.connector import Connection
    from aiohttp.http import HttpProcessingError
    from yarl import URL

_CONNECTING = aiohttp.ClientTimeout(sock_connect=10)


@dataclass(slots=True)
class Response:
    status: int
    headers: Mapping[str, str]
    body: aiohttp.StreamReader
    connection: Connection
    reusable: bool

    def release(self) -> None:
        """Keep the connection if the whole body was read. Otherwise hang up, which tells the server to stop."""
        if self.reusable and self.body.at_eof():
            self.connection.release()
        else:
            _hang_up(self.connection)


class Connections:
    """A pool of connections to the host of `origin`. `headers` must already be free of line breaks."""

    def __init__(self, origin: URL, headers: Mapping[str, str]) -> None:
        proxy = _proxy(origin)
        self._forwarded = proxy is not None and origin.scheme == "http"  # https goes through a tunnel instead
        # Only where the connector is to connect: it is never sent.
        self._target = aiohttp.ClientRequest("GET", origin, proxy=proxy, loop=asyncio.get_running_loop())
        self._headers = {
            "host": self._target.headers["Host"],
            "user-agent": "scaffolding",
            "content-type": "application/json",
        } | {name.lower(): value for name, value in headers.items()}
        if self._forwarded and proxy and proxy.user:
            self._headers["proxy-authorization"] = basic_credentials(proxy)
        self._connector = aiohttp.TCPConnector(limit=0)  # the scheduler holds the limit

    async def close(self) -> None:
        await self._connector.close()

    def head(self, method: str, url: URL) -> bytes:
        """What every request for `url` starts with."""
        lines = [f"{method} {url if self._forwarded else url.raw_path_qs} HTTP/1.1"]
        lines += [f"{name}: {value}" for name, value in self._headers.items()]
        return "".join(f"{line}\r\n" for line in lines).encode("ascii")

    async def send(self, head: bytes, body: bytes, *, keep_alive: bool) -> Response:
        """Return once the response's headers are in. The caller must `release` it."""
        connection = await self._connector.connect(self._target, [], _CONNECTING)
        try:
            protocol, transport = connection.protocol, connection.transport
            if protocol is None or transport is None:
                raise aiohttp.ServerDisconnectedError
            protocol.set_response_params(read_until_eof=True)
            if not keep_alive:
                head += b"connection: close\r\n"
            transport.write(b"%bcontent-length: %d\r\n\r\n%b" % (head, len(body), body))
            message, content = await protocol.read()
            while message.code < 200:  # an interim response
                message, content = await protocol.read()
            # A server may refuse a request before it has read all of it, and the rest would precede the next one.
            reusable = keep_alive and message.code < 300
        except BaseException as error:
            _hang_up(connection)
            if isinstance(error, HttpProcessingError):
                raise aiohttp.ClientPayloadError(f"its reply is not HTTP ({error.message})") from None
            raise
        return Response(message.code, message.headers, content, connection, reusable)


def basic_credentials(url: URL) -> str:
    return "Basic " + b64encode(f"{url.user or ''}:{url.password or ''}".encode()).decode()


def _hang_up(connection: Connection) -> None:
    if connection.transport:
        connection.transport.abort()  # closing alone would wait for ever on a server that has stopped reading
    connection.close()


def _proxy(url: URL) -> URL | None:
    """The environment's proxy for `url`. A server on this machine never has one."""
    host = url.host or ""
    try:
        local = ip_address(host).is_loopback
    except ValueError:
        local = host == "localhost"
    if local or proxy_bypass(host) or not (proxy := getproxies().get(url.scheme)):
        return None
    try:
        return URL(proxy if "://" in proxy else f"http://{proxy}")
    except ValueError:
        raise ConfigError(f"The environment's {url.scheme}_proxy is not a URL: correct it, or unset it.") from None
