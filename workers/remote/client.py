"""One server over HTTP. Every fault leaves here as one of our errors, with no secret in it, and nothing is retried."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from pydantic_core import from_json, to_json

from scaffolding.errors import ConfigError, NoAccess, PromptError, ScaffoldingError, WorkerError, WorkerUnavailable
from scaffolding.extras import needs_extra
from scaffolding.types.base import check_seconds
from scaffolding.workers.remote.connections import Connections, Response, basic_credentials
from scaffolding.workers.remote.errors import error_class, message_of, retry_after
from scaffolding.workers.remote.sse import EventParser

with needs_extra("remote", "A remote worker"):
    import aiohttp
    from yarl import URL

T = TypeVar("T")

TIMEOUT = 600.0  # seconds, by default, for a whole reply or for the next event of a stream
MAX_REPLY_BYTES = 128 * 2**20  # a reply, or one event; 32,000 tokens with 20 alternatives each take about 60 MB
_MAX_ERROR_BYTES = 2**16
_TRAILING_SECONDS = 0.25
_HEADER_NAME = re.compile(r"[A-Za-z0-9_-]+")
_FRAMING = {"connection", "content-length", "transfer-encoding"}
_USERINFO = re.compile(r"(?<=://)[^/\s]*@")


class Endpoint:
    """A base URL, its credentials, and a pool of connections between `open` and `close`.

    A path such as "models" is under the base URL. "../props" is beside a base that ends in /v1, and under any other.
    Redirects are refused, so credentials go to this host alone.
    """

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        timeout: float = TIMEOUT,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        check_seconds("timeout", timeout)
        given = parse_url(url)
        self.url = given.with_user(None).with_path(given.raw_path.rstrip("/"), encoded=True)  # also drops the query
        self.name = str(self.url).rstrip("/")
        self.keep_alive = True  # set before a request; False gives it a connection of its own
        self._query = given.query
        self._timeout = timeout
        self._headers = _headers(given, api_key, headers or {})
        self._secrets = _secrets(given, api_key, self._headers)
        self._heads: dict[tuple[str, str], bytes] = {}
        self._connections: Connections | None = None

    async def open(self) -> None:
        self._connections = Connections(self.url, self._headers)
        self._heads.clear()

    async def close(self) -> None:
        connections, self._connections = self._connections, None
        if connections:
            await connections.close()

    async def get(self, path: str) -> Any:
        """The JSON of the reply, or None if it is empty."""
        return await self._request("GET", path, None, self._json)

    async def post(self, path: str, body: Mapping[str, Any]) -> Any:
        return await self._request("POST", path, body, self._json)

    async def stream(self, path: str, body: Mapping[str, Any], take: Callable[[Any], bool]) -> None:
        """Pass the JSON of each server-sent event to `take`. When that returns True, hang up."""

        async def read(response: Response, deadline: asyncio.Timeout) -> None:
            if response.headers.get("Content-Type", "").startswith("application/json"):  # the server does not stream
                take(await self._json(response, deadline))
                return
            parser, loop = EventParser(), asyncio.get_running_loop()
            while True:
                data = await response.body.readany()
                events = parser.feed(data or b"\n\n")  # the last event may lack its blank line
                for event in events:
                    if event == b"[DONE]":
                        await _await_end(response)
                        return
                    if take(self._decoded(event)):
                        return
                if not data:
                    return
                if parser.pending > MAX_REPLY_BYTES:
                    raise self._too_large()
                if events:  # comments keep a connection open, but are no sign of progress
                    deadline.reschedule(loop.time() + self._timeout)

        await self._request("POST", path, body, read)

    def quote(self, text: object) -> str:
        """A server's words, fit for an error message: one short line with no secret and no control character."""
        words = _USERINFO.sub("", str(text))
        for secret in self._secrets:
            words = words.replace(secret, "***")
        line = "".join(each if each.isprintable() else " " for each in words[:2000])
        return " ".join(line.split())[:400]

    async def _request(
        self,
        method: str,
        path: str,
        body: Mapping[str, Any] | None,
        read: Callable[[Response, asyncio.Timeout], Awaitable[T]],
    ) -> T:
        if (connections := self._connections) is None:
            raise ConfigError(f"The worker for {self.name} is not started: use it in a Scaffold, or in async with.")
        try:
            data = b"" if body is None else to_json(body)
        except ValueError:
            raise PromptError("The prompt is not valid Unicode: it holds half of a surrogate pair.") from None
        if (head := self._heads.get((method, path))) is None:
            head = self._heads[method, path] = connections.head(method, self._resolve(path))
        try:
            async with asyncio.timeout(self._timeout) as deadline:
                response = await connections.send(head, data, keep_alive=self.keep_alive)
                try:
                    if response.status >= 300:
                        raise await self._refusal(response)
                    return await read(response, deadline)
                finally:
                    response.release()
        # aiohttp's errors may hold a proxy's password or the server's echo of a key, so they are not kept as causes.
        except aiohttp.ClientSSLError as error:
            raise NoAccess(f"{self.name} has no secure connection to offer: {self.quote(error)}") from None
        except (aiohttp.ClientError, OSError) as error:
            if deadline.expired():
                problem = f"{self.name} did not answer in {self._timeout:g} s: check the server, or raise timeout."
            else:
                problem = f"The connection to {self.name} failed: {self.quote(error) or type(error).__name__}"
            raise WorkerUnavailable(problem) from None

    def _resolve(self, path: str) -> URL:
        base = self.name.removesuffix("/v1") if path.startswith("../") else self.name
        return (URL(base, encoded=True) / path.removeprefix("../")).with_query(self._query)

    async def _json(self, response: Response, _: asyncio.Timeout) -> Any:
        data = await _read(response, MAX_REPLY_BYTES)
        if len(data) > MAX_REPLY_BYTES:
            raise self._too_large()
        return self._decoded(data) if data else None

    def _decoded(self, data: bytes) -> Any:
        try:
            reply = from_json(data)
        except ValueError:
            shown = self.quote(data[:_MAX_ERROR_BYTES].decode(errors="replace"))
            raise WorkerError(f"{self.name} sent something other than JSON: {shown}") from None
        if isinstance(reply, dict) and (reply.get("error") or reply.get("object") == "error"):
            raise error_class(None, reply)(f"{self.name} reported an error: {self.quote(message_of(reply))}")
        return reply

    async def _refusal(self, response: Response) -> ScaffoldingError:
        status, heading = response.status, f"{self.name} answered {response.status}"
        if status < 400:
            target = self.quote(response.headers.get("Location", "").partition("?")[0])
            return NoAccess(f"{heading}, a redirect to {target}, which is not followed: give the final URL.")
        data = await _read(response, _MAX_ERROR_BYTES)
        try:
            reply = from_json(data)
        except ValueError:
            reply = data.decode(errors="replace")
        message = f"{heading}: {self.quote(message_of(reply) or 'no reason given')}"
        if status in (401, 403):
            message += " (pass api_key, or set SCAFFOLDING_API_KEY)"
        kind = error_class(status, reply)
        if kind is WorkerUnavailable:
            return WorkerUnavailable(message, retry_after=retry_after(response.headers))
        return kind(message)

    def _too_large(self) -> WorkerError:
        return WorkerError(f"{self.name} sent a reply of more than {MAX_REPLY_BYTES // 2**20} MiB.")


def parse_url(url: str) -> URL:
    """An http(s) URL. The error does not repeat a bad one, which may hold a password."""
    try:
        parsed = URL(url)
        # An "@" after the host is the end of a password with a "/", "?" or "#" in it.
        if parsed.scheme in ("http", "https") and parsed.host and "@" not in parsed.raw_path + parsed.raw_fragment:
            return parsed
    except (TypeError, ValueError):
        pass
    raise ConfigError("A server's URL looks like http://host:8000/v1, with any password in it percent-encoded.")


def _headers(url: URL, api_key: str | None, extra: Mapping[str, str]) -> dict[str, str]:
    if api_key is not None and not isinstance(api_key, str):
        raise ConfigError(f"api_key must be a string, got a {type(api_key).__name__}")
    if api_key and (url.user or url.password):
        raise ConfigError("Give either api_key or a user and password in the URL: they share one header.")
    headers = {}
    if url.user or url.password:
        headers["Authorization"] = basic_credentials(url)
    elif api_key:
        headers["Authorization"] = f"Bearer {api_key.strip()}"
    headers.update(extra)
    for name, value in headers.items():
        if not (isinstance(name, str) and _HEADER_NAME.fullmatch(name)) or name.lower() in _FRAMING:
            raise ConfigError("A header's name is letters, digits and hyphens, and not one that frames the request.")
        if not (isinstance(value, str) and value.isascii() and value.isprintable()):
            what = "The API key" if name == "Authorization" else f"The header {name}"
            raise ConfigError(f"{what} must be one line of ASCII text.")
    return headers


def _secrets(url: URL, api_key: str | None, headers: Mapping[str, str]) -> list[str]:
    """What a server might echo and no message may hold, longest first."""
    possible = [
        *(value.rpartition(" ")[2] for value in headers.values()),  # without a scheme, such as "Bearer"
        *(pair.partition("=")[2] for pair in url.raw_query_string.split("&")),
        *url.query.values(),
        url.user or "",
    ]
    # A short value, such as version=1 or the placeholder key "x", is no secret, and blanking it would garble messages.
    secrets = {value for value in possible if len(value) >= 8}
    secrets |= {value for value in ((api_key or "").strip(), url.password or "") if len(value) >= 4}
    return sorted(secrets, key=len, reverse=True)


async def _await_end(response: Response) -> None:
    """A connection is used again only if its body was read to the end, which may trail the last event."""
    with suppress(TimeoutError, aiohttp.ClientError):
        async with asyncio.timeout(_TRAILING_SECONDS):
            await response.body.readany()


async def _read(response: Response, limit: int) -> bytes:
    """The body, or a little more than `limit` bytes of it."""
    pieces, size = [], 0
    while size <= limit and not response.body.at_eof():
        pieces.append(await response.body.readany())
        size += len(pieces[-1])
    return b"".join(pieces)
