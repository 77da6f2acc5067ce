"""The HTTP client of the remote workers: JSON requests and server-sent events on an aiohttp `ClientSession`.

Every failure is raised as one of our errors, with secrets redacted. Retrying a task is left to the scheduler.
"""

import asyncio
import io
import re
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from ipaddress import ip_address
from typing import Any, TypeVar
from urllib.request import getproxies, proxy_bypass

from pydantic_core import from_json, to_json

from scaffolding.errors import (
    ConfigError,
    NoAccess,
    Outage,
    PromptError,
    RateLimited,
    ScaffoldingError,
    TimedOut,
    WorkerError,
    WorkerUnavailable,
)
from scaffolding.extras import needs_extra
from scaffolding.workers.remote.credentials import basic_auth, checked_headers, parse_url, secrets_of
from scaffolding.workers.remote.errors import (
    NotAReply,
    OverTokenRate,
    Unauthorized,
    error_class,
    message_of,
    retry_after,
)
from scaffolding.workers.remote.keys import EnvironmentKeys, Key
from scaffolding.workers.remote.silence import Traffic, Watch
from scaffolding.workers.remote.sse import EventParser

with needs_extra("remote", "A remote worker"):
    import aiohttp
    from yarl import URL

T = TypeVar("T")

# The limit on a response or on one event. 32,000 tokens with 20 top log-probabilities each take about 60 MB.
MAX_RESPONSE_BYTES = 128 * 2**20
_MAX_ERROR_BYTES = 2**16
_CONNECT_SECONDS = 10
_END_OF_BODY_SECONDS = 0.25
# TCP probes a silent connection. That keeps it open through a NAT, and finds a vanished machine within two minutes.
_TCP_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 4}
_MAY_HAVE_RUN = {424, 499, 500, 502, 504, 520, 524}  # With any other error status, the server has done no work.
_EVENT_TYPES = {"text/event-stream", "application/x-ndjson"}
_DEFAULT_HEADERS = {
    "user-agent": "scaffolding",
    "content-type": "application/json",
    "accept-encoding": "identity",  # A gateway that compresses a stream holds its events back.
}
_USERINFO = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"\?\S+")


class HttpClient:
    """Sends requests to one base URL, on a pool of connections that lasts from `open` to `close`.

    A path such as "models" is appended to the base URL. A path such as "../props" first drops a trailing /v1 from it.
    Redirects are not followed, so credentials go only to this host. Cancelling a request closes its connection, which
    tells the server to stop generating. Without `api_key` or a login in the URL, `open` chooses a key from the
    environment.
    """

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        timeout: float | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.traffic = Traffic(timeout)
        given = parse_url(url)
        # `with_path` also drops the query, so `url` and `name` hold no secret.
        self.url = given.with_user(None).with_path(given.raw_path.rstrip("/"), encoded=True)
        self.name = str(self.url).rstrip("/")
        self._query = given.query
        self._given, self._own_headers = given, dict(headers or {})
        has_login = api_key is not None or given.user or given.password
        self._environment = None if has_login else EnvironmentKeys(self.name)
        self._use(Key(api_key, "check api_key, or the login in the URL"))
        self._urls: dict[str, URL] = {}  # A cache of `_resolve`, by path.
        self._request_options: dict[str, Any] = {}
        self._session: aiohttp.ClientSession | None = None
        self.outages = 0  # After each, the server may be another process.
        self._has_answered = False
        self._ends_streams = False  # It has been seen to end a stream with [DONE].

    async def open(self, *, keep_alive: bool = True) -> None:
        """Start a new pool, in place of any earlier one. Without `keep_alive`, no connection is used twice."""
        if self._environment:
            self._use(self._environment.choose())
        await self.close()
        # Headers go with each request. aiohttp would also send a session's default headers, and so the key, to a proxy.
        self._request_options = {"headers": self._headers, "allow_redirects": False}
        if proxy := _environment_proxy(self.url):
            self._request_options["proxy"] = proxy.with_user(None)
            login = {"proxy-authorization": basic_auth(proxy)} if proxy.user else {}
            if self.url.scheme == "https":  # The proxy reads only the CONNECT request, and the server reads the rest.
                self._request_options["proxy_headers"] = login
            else:
                self._request_options["headers"] = self._headers | login
        self._session = aiohttp.ClientSession(
            # The scheduler limits the requests in flight, and `_request` limits their time.
            connector=aiohttp.TCPConnector(limit=0, force_close=not keep_alive, socket_factory=_socket),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    async def get(self, path: str, watch: Watch | None = None) -> Any:
        """The decoded JSON of the response, or None if its body is empty."""
        return await self._request("GET", path, None, self._read_json, watch or self.traffic.watch_lookup())

    async def post(self, path: str, body: Mapping[str, Any], watch: Watch | None = None) -> Any:
        """`watch` comes from `traffic`, for a request that makes the model generate."""
        return await self._request("POST", path, body, self._read_json, watch or self.traffic.watch())

    async def stream(self, path: str, body: Mapping[str, Any], on_event: Callable[[Any], bool], watch: Watch) -> Any:
        """POST `body`, and pass each server-sent event or JSON line to `on_event`. If that returns True, disconnect.

        `on_event` tells `watch` of the model's output. If the server does not stream, return its whole reply instead.
        """

        async def read_events(response: aiohttp.ClientResponse, watch: Watch) -> Any:
            data = await _read_some(response, watch)
            if response.content_type not in _EVENT_TYPES:
                while data.isspace():
                    data = await _read_some(response, watch)
                if response.content_type == "application/json" or not data.lstrip().startswith((b"d", b"e", b":")):
                    return await self._read_json(response, watch, data) or {}
            parser = EventParser(lines=response.content_type == "application/x-ndjson")
            while True:
                for event in parser.feed(data or b"\n\n"):  # The last event may lack its blank line.
                    if event == b"[DONE]":
                        self._ends_streams = True
                        await _read_end_of_body(response)
                        return None
                    if on_event(self._decode(event, may_be_cut=not data)):
                        return None
                if not data:
                    if self._ends_streams:
                        raise self._cut_short()
                    return None
                if parser.pending > MAX_RESPONSE_BYTES:
                    raise self._too_large()
                data = await _read_some(response, watch)

        return await self._request("POST", path, body, read_events, watch)

    def sanitize(self, text: object) -> str:
        """Make a server's text safe for an error message: one short line with no secret and no control character."""
        redacted = _USERINFO.sub("", str(text))
        for secret in self._secrets:
            redacted = redacted.replace(secret, "***")
        line = "".join(each if each.isprintable() else " " for each in redacted[:2000])
        return " ".join(line.split())[:400]

    def _use(self, key: Key) -> None:
        own = checked_headers(self._given, key.value, self._own_headers)
        self._secrets = secrets_of(self._given, key.value, own)
        self._headers = _DEFAULT_HEADERS | {name.lower(): value for name, value in own.items()}
        self._key_advice = key.advice

    async def _request(
        self,
        method: str,
        path: str,
        body: Mapping[str, Any] | None,
        read: Callable[[aiohttp.ClientResponse, Watch], Awaitable[T]],
        watch: Watch,
    ) -> T:
        if (session := self._session) is None:
            raise ConfigError(f"The worker for {self.name} is not started: use it in a Scaffold, or in async with.")
        try:
            payload = None if body is None else to_json(body)
        except ValueError:
            raise PromptError("The prompt is not valid Unicode: it holds half of a surrogate pair.") from None
        # aiohttp uploads a file object in chunks, so a cancelled request with large images is not sent to its end.
        data = None if payload is None else io.BytesIO(payload)
        try:
            async with (
                watch.running(payload),
                session.request(method, self._resolve(path), data=data, **self._request_options) as response,
            ):
                self._has_answered = True
                if response.status >= 300:
                    watch.refused = response.status not in _MAY_HAVE_RUN
                    raise await self._status_error(response, watch)
                return await read(response, watch)
        except (aiohttp.ClientError, OSError) as error:
            watch.refused |= isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
            failure = self._connection_error(error, watch)
        except WorkerUnavailable as error:
            self.outages += not isinstance(error, RateLimited)
            raise
        self.outages += 1
        # aiohttp's errors hold the request's headers and URL. Raising outside `except` leaves them out of the chain.
        raise failure

    def _resolve(self, path: str) -> URL:
        if path not in self._urls:
            base = self.name.removesuffix("/v1") if path.startswith("../") else self.name
            self._urls[path] = (URL(base, encoded=True) / path.removeprefix("../")).with_query(self._query)
        return self._urls[path]

    async def _read_json(self, response: aiohttp.ClientResponse, watch: Watch, start: bytes = b"") -> Any:
        data = start + await _read_at_most(response, watch, MAX_RESPONSE_BYTES)
        if len(data) > MAX_RESPONSE_BYTES:
            raise self._too_large()
        is_framed = "Content-Length" in response.headers or response.status == 204
        return self._decode(data) if data or not is_framed else None

    def _decode(self, data: bytes, *, may_be_cut: bool = False) -> Any:
        """Parse JSON, and raise the error that it reports, if it reports one despite the status of 200."""
        try:
            reply = from_json(data)
        except ValueError as error:
            if may_be_cut or _ends_early(error):
                raise self._cut_short() from None
            shown = self.sanitize(data[:_MAX_ERROR_BYTES].decode(errors="replace"))
            raise NotAReply(f"{self.name} sent something other than JSON: {shown}") from None
        if isinstance(reply, dict) and (reply.get("error") or reply.get("object") == "error"):
            raise self._reported(None, reply, {})
        return reply

    async def _status_error(self, response: aiohttp.ClientResponse, watch: Watch) -> ScaffoldingError:
        if (status := response.status) < 400:
            target = self.sanitize(response.headers.get("Location", "").partition("?")[0])
            return NoAccess(
                f"{self.name} answered {status}, a redirect to {target}, which is not followed: give the final URL."
            )
        data = await _read_at_most(response, watch, _MAX_ERROR_BYTES)
        try:
            reply = from_json(data)
        except ValueError as error:
            # What a 400 means is in its body.
            if status == 400 and data and len(data) <= _MAX_ERROR_BYTES and _ends_early(error):
                return self._cut_short()
            reply = data.decode(errors="replace")
        return self._reported(status, reply, response.headers)

    def _reported(self, status: int | None, reply: Any, headers: Mapping[str, str]) -> ScaffoldingError:
        what = f"answered {status}" if status else "reported an error"
        message = f"{self.name} {what}: {self.sanitize(message_of(reply) or 'no reason given')}"
        kind = error_class(status, reply, wait := retry_after(headers))
        if issubclass(kind, WorkerUnavailable):
            return kind(message, retry_after=wait)
        if kind is Unauthorized:
            message += f" ({self._key_advice})"
        return kind(f"{message} (lower max_tokens, or shorten the prompt)" if kind is OverTokenRate else message)

    def _connection_error(self, error: Exception, watch: Watch) -> ScaffoldingError:
        # aiohttp's messages quote the URL with its query string, which may hold a key of any length.
        cause = self.sanitize(_QUERY.sub("", str(error))) or type(error).__name__
        if isinstance(error, aiohttp.ClientSSLError):
            return NoAccess(f"{self.name} has no secure connection to offer: {cause}")
        if watch.waited:
            return TimedOut(f"{self.name} did not answer in {watch.waited:g} s: check the server, or raise timeout.")
        # Until something there has spoken HTTP, the address may be wrong, and a worker's start should not wait for it.
        is_absent = watch.refused or isinstance(error, aiohttp.ClientResponseError)
        kind = WorkerUnavailable if is_absent and not self._has_answered else Outage
        return kind(f"The connection to {self.name} failed: {cause}")

    def _cut_short(self) -> Outage:
        return Outage(f"{self.name} broke off before its reply ended.")

    def _too_large(self) -> WorkerError:
        return WorkerError(f"{self.name} sent a reply of more than {MAX_RESPONSE_BYTES // 2**20} MiB.")


def _environment_proxy(url: URL) -> URL | None:
    """The proxy that the environment sets for `url`. A server on loopback never has one.

    aiohttp's `trust_env` is not used, because it also sends logins from ~/.netrc and does not exempt loopback.
    """
    host = url.host or ""
    try:
        local = ip_address(host).is_loopback
    except ValueError:
        local = host == "localhost"
    if local or proxy_bypass(host) or not (proxy := getproxies().get(url.scheme)):
        return None
    with suppress(ValueError):
        if (parsed := URL(proxy if "://" in proxy else f"http://{proxy}")).host:
            return parsed
    raise ConfigError(f"The environment's {url.scheme}_proxy is not a URL: correct it, or unset it.")


async def _read_end_of_body(response: aiohttp.ClientResponse) -> None:
    """Wait briefly for the end of the body, which may arrive after [DONE]. Only then can the connection be reused."""
    with suppress(TimeoutError, aiohttp.ClientError):
        async with asyncio.timeout(_END_OF_BODY_SECONDS):
            await response.content.readany()


async def _read_some(response: aiohttp.ClientResponse, watch: Watch) -> bytes:
    """The next bytes of the body, or none at its end."""
    data = await response.content.readany()
    watch.on_bytes()
    return data


async def _read_at_most(response: aiohttp.ClientResponse, watch: Watch, limit: int) -> bytes:
    """Read the body, but stop after the first chunk that takes it past `limit` bytes."""
    chunks, size = [], 0
    while size <= limit and not response.content.at_eof():
        chunks.append(await _read_some(response, watch))
        size += len(chunks[-1])
    return b"".join(chunks)


def _ends_early(error: ValueError) -> bool:
    """Whether the text was the start of some JSON. Nothing else shows a cut in a body that ends with its connection."""
    return str(error).startswith("EOF while parsing")


def _socket(address: tuple[Any, ...]) -> socket.socket:
    opened = socket.socket(*address[:3])
    opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_KEEPALIVE.items():
        with suppress(AttributeError, OSError):  # Not every system has each option.
            opened.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return opened
