"""The HTTP client of the remote workers: JSON requests and server-sent events on an aiohttp `ClientSession`.

Every failure is raised as one of our errors, with secrets redacted. Retrying a task is left to the scheduler.
"""

import asyncio
import io
import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from ipaddress import ip_address
from typing import Any, TypeVar
from urllib.request import getproxies, proxy_bypass

from pydantic_core import from_json, to_json

from scaffolding.errors import ConfigError, NoAccess, PromptError, ScaffoldingError, WorkerError, WorkerUnavailable
from scaffolding.extras import needs_extra
from scaffolding.types.base import check_seconds
from scaffolding.workers.remote.credentials import basic_auth, checked_headers, parse_url, secrets_of
from scaffolding.workers.remote.errors import error_class, message_of, retry_after
from scaffolding.workers.remote.sse import EventParser

with needs_extra("remote", "A remote worker"):
    import aiohttp
    from yarl import URL

T = TypeVar("T")

TIMEOUT = 600.0  # The default wait, in seconds, for a whole response or for the next event of a stream.
_SLOWEST_TOKENS_PER_SECOND = 5  # The default wait for a whole response grows, so that a model this slow can finish.
# The limit on a response or on one event. 32,000 tokens with 20 top log-probabilities each take about 60 MB.
MAX_RESPONSE_BYTES = 128 * 2**20
_MAX_ERROR_BYTES = 2**16
_CONNECT_SECONDS = 10
_END_OF_BODY_SECONDS = 0.25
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
    tells the server to stop generating.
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
        # `with_path` also drops the query, so `url` and `name` hold no secret.
        self.url = given.with_user(None).with_path(given.raw_path.rstrip("/"), encoded=True)
        self.name = str(self.url).rstrip("/")
        self._query = given.query
        self._timeout = timeout
        own = checked_headers(given, api_key, headers or {})
        self._secrets = secrets_of(given, api_key, own)
        self._headers = _DEFAULT_HEADERS | {name.lower(): value for name, value in own.items()}
        self._urls: dict[str, URL] = {}  # A cache of `_resolve`, by path.
        self._request_options: dict[str, Any] = {}
        self._session: aiohttp.ClientSession | None = None

    async def open(self, *, keep_alive: bool = True) -> None:
        """Start a new pool, in place of any earlier one. Without `keep_alive`, no connection is used twice."""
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
            connector=aiohttp.TCPConnector(limit=0, force_close=not keep_alive),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    async def get(self, path: str) -> Any:
        """The decoded JSON of the response, or None if its body is empty."""
        return await self._request("GET", path, None, self._read_json)

    async def post(self, path: str, body: Mapping[str, Any], *, tokens: int = 0) -> Any:
        """`tokens` is how many the server may generate before it answers."""
        seconds = max(TIMEOUT, tokens / _SLOWEST_TOKENS_PER_SECOND) if self._timeout == TIMEOUT else None
        return await self._request("POST", path, body, self._read_json, seconds)

    async def stream(self, path: str, body: Mapping[str, Any], on_event: Callable[[Any], bool]) -> None:
        """POST `body`, and pass each server-sent event or JSON line to `on_event`. If that returns True, disconnect."""

        async def read_events(response: aiohttp.ClientResponse, deadline: asyncio.Timeout) -> None:
            if response.content_type == "application/json":  # The server ignored "stream".
                on_event(await self._read_json(response, deadline))
                return
            parser = EventParser(lines=response.content_type == "application/x-ndjson")
            loop = asyncio.get_running_loop()
            while True:
                data = await response.content.readany()
                events = parser.feed(data or b"\n\n")  # The last event may lack its blank line.
                for event in events:
                    if event == b"[DONE]":
                        await _read_end_of_body(response)
                        return
                    if on_event(self._decode(event)):
                        return
                if not data:
                    return
                if parser.pending > MAX_RESPONSE_BYTES:
                    raise self._too_large()
                if events:  # Keep-alive comments are no sign of progress, so they do not extend the deadline.
                    deadline.reschedule(loop.time() + self._timeout)

        await self._request("POST", path, body, read_events)

    def sanitize(self, text: object) -> str:
        """Make a server's text safe for an error message: one short line with no secret and no control character."""
        redacted = _USERINFO.sub("", str(text))
        for secret in self._secrets:
            redacted = redacted.replace(secret, "***")
        line = "".join(each if each.isprintable() else " " for each in redacted[:2000])
        return " ".join(line.split())[:400]

    async def _request(
        self,
        method: str,
        path: str,
        body: Mapping[str, Any] | None,
        read: Callable[[aiohttp.ClientResponse, asyncio.Timeout], Awaitable[T]],
        seconds: float | None = None,
    ) -> T:
        seconds = seconds or self._timeout
        if (session := self._session) is None:
            raise ConfigError(f"The worker for {self.name} is not started: use it in a Scaffold, or in async with.")
        try:
            # aiohttp uploads a file object in chunks, so a cancelled request with large images is not sent to its end.
            data = None if body is None else io.BytesIO(to_json(body))
        except ValueError:
            raise PromptError("The prompt is not valid Unicode: it holds half of a surrogate pair.") from None
        try:
            async with (
                asyncio.timeout(seconds) as deadline,
                session.request(method, self._resolve(path), data=data, **self._request_options) as response,
            ):
                if response.status >= 300:
                    raise await self._status_error(response)
                return await read(response, deadline)
        except (aiohttp.ClientError, OSError) as error:
            failure = self._connection_error(error, waited=seconds if deadline.expired() else None)
        # aiohttp's errors hold the request's headers and URL. Raising outside `except` leaves them out of the chain.
        raise failure

    def _resolve(self, path: str) -> URL:
        if path not in self._urls:
            base = self.name.removesuffix("/v1") if path.startswith("../") else self.name
            self._urls[path] = (URL(base, encoded=True) / path.removeprefix("../")).with_query(self._query)
        return self._urls[path]

    async def _read_json(self, response: aiohttp.ClientResponse, _: asyncio.Timeout) -> Any:
        data = await _read_at_most(response, MAX_RESPONSE_BYTES)
        if len(data) > MAX_RESPONSE_BYTES:
            raise self._too_large()
        return self._decode(data) if data else None

    def _decode(self, data: bytes) -> Any:
        """Parse JSON, and raise the error that it reports, if it reports one despite the status of 200."""
        try:
            reply = from_json(data)
        except ValueError:
            shown = self.sanitize(data[:_MAX_ERROR_BYTES].decode(errors="replace"))
            raise WorkerError(f"{self.name} sent something other than JSON: {shown}") from None
        if isinstance(reply, dict) and (reply.get("error") or reply.get("object") == "error"):
            raise error_class(None, reply)(f"{self.name} reported an error: {self.sanitize(message_of(reply))}")
        return reply

    async def _status_error(self, response: aiohttp.ClientResponse) -> ScaffoldingError:
        status, heading = response.status, f"{self.name} answered {response.status}"
        if status < 400:
            target = self.sanitize(response.headers.get("Location", "").partition("?")[0])
            return NoAccess(f"{heading}, a redirect to {target}, which is not followed: give the final URL.")
        data = await _read_at_most(response, _MAX_ERROR_BYTES)
        try:
            reply = from_json(data)
        except ValueError:
            reply = data.decode(errors="replace")
        message = f"{heading}: {self.sanitize(message_of(reply) or 'no reason given')}"
        if status in (401, 403):
            message += " (pass api_key, or set SCAFFOLDING_API_KEY)"
        kind = error_class(status, reply)
        if kind is WorkerUnavailable:
            return WorkerUnavailable(message, retry_after=retry_after(response.headers))
        return kind(message)

    def _connection_error(self, error: Exception, *, waited: float | None) -> ScaffoldingError:
        # aiohttp's messages quote the URL with its query string, which may hold a key of any length.
        cause = self.sanitize(_QUERY.sub("", str(error))) or type(error).__name__
        if isinstance(error, aiohttp.ClientSSLError):
            return NoAccess(f"{self.name} has no secure connection to offer: {cause}")
        if waited:
            advice = "check the server, or raise timeout"
            return WorkerUnavailable(f"{self.name} did not answer in {waited:g} s: {advice}.")
        return WorkerUnavailable(f"The connection to {self.name} failed: {cause}")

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


async def _read_at_most(response: aiohttp.ClientResponse, limit: int) -> bytes:
    """Read the body, but stop after the first chunk that takes it past `limit` bytes."""
    chunks, size = [], 0
    while size <= limit and not response.content.at_eof():
        chunks.append(await response.content.readany())
        size += len(chunks[-1])
    return b"".join(chunks)
