"""The stdio and streamable HTTP transports to an MCP server, and the redaction of their secrets."""

import asyncio
import json
import os
import re
import shutil
import sys
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from scaffolding.concurrency import in_thread
from scaffolding.errors import ConfigError
from scaffolding.extras import needs_extra

with needs_extra("mcp", "McpTools"):
    from mcp import StdioServerParameters, stdio_client
    from mcp.client.streamable_http import streamable_http_client

    # isort: split
    import httpx2

_SECRET_NAME = re.compile(r"(key|token|secret|pass|password|authorization|cookie)\Z", re.IGNORECASE)
# The shortest value that is redacted, in characters, if its name matches `_SECRET_NAME` and if it does not. Redacting
# shorter values, as in DEBUG=1, would garble a tool's output.
_MIN_NAMED_SECRET, _MIN_UNNAMED_SECRET = 4, 8
_HEADER = re.compile(r"[!#-'*+.^-z|~0-9A-Z-]+\n[!-~]([ -~]*[!-~])?")  # This matches "name\nvalue".
# We keep the last bytes of a server's stderr, and show the last characters of those after redaction.
_STDERR_KEPT, _STDERR_SHOWN = 65_536, 1000
# The HTTP statuses with which the server refused the current call's requests in a session. The SDK's errors omit the
# status, but it sends each request in its caller's context.
REFUSALS: ContextVar[list[int]] = ContextVar("refusals")
_REFUSING = {400, 401, 403, 409, 410, 422}  # The SDK itself reads 404.


class Transport:
    """A way to reach a server. `settings` are the (name, value) pairs among which secrets are looked for."""

    name: str  # This is shown in errors and traces, so it holds no secret.
    failure_hint = ""  # Evidence of why the last connection failed, as a sentence to append to an error.

    def __init__(self, settings: Iterable[tuple[str, str]]) -> None:
        secrets = {value for name, value in settings if _is_secret(name, value)}
        spellings = secrets | {repr(secret)[1:-1] for secret in secrets}
        spellings |= {json.dumps(secret, ensure_ascii=False)[1:-1] for secret in secrets}
        self._secrets = sorted(spellings, key=len, reverse=True)

    def redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    def connect(self) -> Any:
        """An async context manager that yields the streams for the SDK's `Client`."""
        raise NotImplementedError


class StdioTransport(Transport):
    def __init__(self, command: Sequence[str], env: Mapping[str, str], cwd: str | os.PathLike[str] | None) -> None:
        super().__init__(env.items())
        self._command, self._env, self._cwd = list(command), dict(env), Path(cwd) if cwd else None
        if self._cwd and not self._cwd.is_dir():
            raise ConfigError(f"cwd must be a folder, got {str(cwd)!r:.200}")
        program = os.path.join(cwd or "", command[0]) if os.path.dirname(command[0]) else command[0]
        if not shutil.which(program, path=env.get("PATH")):
            raise ConfigError(f"The MCP server's program {command[0]!r:.200} was not found, or cannot be run.")
        # The name shows only the program and its script, because other arguments may be secrets.
        files = [each for each in command[1:] if os.path.isfile(os.path.join(cwd or "", each))]
        self.name = " ".join(map(os.path.basename, [command[0], *files[:1]]))

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Any]:
        command = self._command
        if os.name == "posix":  # On Windows, the SDK's job object already ends the whole process tree.
            supervisor = str(Path(__file__).with_name("supervisor.py"))
            command = [sys.executable, "-I", "-S", supervisor, str(os.getpid()), *command]
        parameters = StdioServerParameters(command=command[0], args=command[1:], env=self._env, cwd=self._cwd)
        reader, writer = os.pipe()
        stderr = in_thread(lambda: _read_tail(reader))
        try:
            with os.fdopen(writer, "w") as errlog:
                async with stdio_client(parameters, errlog) as streams:
                    yield streams
        finally:
            stderr.add_done_callback(self._record_stderr)
            await asyncio.wait([stderr], timeout=1)

    def _record_stderr(self, stderr: asyncio.Future[str]) -> None:
        text = self.redact(stderr.result()).strip()[-_STDERR_SHOWN:]
        self.failure_hint = text and f" Its stderr ends with {text!r}"


class HttpTransport(Transport):
    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise ConfigError('An MCP server is an http(s) URL, or a command as a list: ["python", "server.py"].')
        for name, value in headers.items():
            if not _HEADER.fullmatch(f"{name}\n{value}"):
                raise ConfigError(f"The header {name!r:.60} must be printable ASCII, with no space or newline around.")
        # A server may echo a token without its scheme, such as "Bearer".
        tokens = [(name, value.partition(" ")[2]) for name, value in headers.items()]
        super().__init__([*headers.items(), *tokens, *parse_qsl(parts.query), ("password", parts.password or "")])
        self._url, self._headers = url, dict(headers)
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"  # Some services put a key in the path.

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Any]:
        async def record_status(response: httpx2.Response) -> None:
            self.failure_hint = f" It answered with HTTP status {response.status_code}." if response.is_error else ""
            if response.status_code in _REFUSING and "mcp-session-id" in response.request.headers:
                REFUSALS.get([]).append(response.status_code)

        self.failure_hint = ""
        timeout = httpx2.Timeout(None, connect=30)  # Each tool call has its own timeout.
        async with (
            httpx2.AsyncClient(
                headers=self._headers, timeout=timeout, event_hooks={"response": [record_status]}
            ) as client,
            streamable_http_client(self._url, http_client=client, keep_open_on_network_error=True) as streams,
        ):
            yield streams


def _is_secret(name: str, value: str) -> bool:
    if _SECRET_NAME.search(name):
        return len(value) >= _MIN_NAMED_SECRET
    return len(value) >= _MIN_UNNAMED_SECRET and not os.path.exists(value)


def _read_tail(pipe: int) -> str:
    kept = b""
    with os.fdopen(pipe, "rb", buffering=0) as stream:
        while chunk := stream.read(_STDERR_KEPT):
            kept = (kept + chunk)[-_STDERR_KEPT:]
    return kept.decode(errors="replace")
