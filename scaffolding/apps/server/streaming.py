"""Streams a response as server-sent events (SSE)."""

import asyncio
import json
from collections.abc import Iterable

from aiohttp import web

from scaffolding.apps.server.choices import ChoiceChunk
from scaffolding.apps.server.errors import to_api_error
from scaffolding.apps.server.protocol.responses import Json, ResponseBuilder
from scaffolding.apps.server.runner import JobRunner
from scaffolding.apps.server.settings import ServerSettings
from scaffolding.concurrency import cancel_and_wait

# X-Accel-Buffering asks a proxy such as nginx to forward each event at once.
_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class EventStream(web.StreamResponse):
    """An SSE response. Its headers wait for the first output or keep-alive, so an early failure gets its own status."""

    def __init__(self, request: web.Request, settings: ServerSettings) -> None:
        super().__init__(headers=_HEADERS)
        self.outcome = 200  # Metrics record this status, which also reflects a failure after the headers were sent.
        self._request = request
        self._settings = settings

    async def relay(self, runner: JobRunner, builder: ResponseBuilder) -> None:
        """Run the job and stream its chunks. A failure after the headers were sent becomes an error event."""
        chunks: list[ChoiceChunk] = []  # The run never waits for a slow client. Its token limit bounds this buffer.
        wakeup = asyncio.Event()

        def send(chunk: ChoiceChunk) -> None:
            chunks.append(chunk)
            wakeup.set()

        run = asyncio.create_task(runner.generate(builder.job, send))
        run.add_done_callback(lambda _: wakeup.set())
        try:
            while not run.done():
                try:
                    async with asyncio.timeout(self._settings.keep_alive_seconds):
                        await wakeup.wait()
                except TimeoutError:
                    await self._send(b": keep-alive\n\n")
                    continue
                wakeup.clear()
                if not run.done():
                    await self._send(_drain(builder, chunks))
        finally:
            await cancel_and_wait([run])

        try:
            usages = run.result()
        except Exception as error:
            if not self.prepared:
                raise
            failure = to_api_error(error)
            self.outcome = failure.status
            await self._send(_drain(builder, chunks) + _events([failure.body()]))
        else:
            usage = [builder.usage_event(usages)] if builder.job.body.stream_options.include_usage else []
            await self._send(_drain(builder, chunks) + _events(usage) + b"data: [DONE]\n\n")

    async def _send(self, data: bytes) -> None:
        try:
            async with asyncio.timeout(self._settings.client_timeout_seconds):
                await self.prepare(self._request)
                await self.write(data)
        except (TimeoutError, ConnectionError):  # The client has disconnected, or has stopped reading.
            if self._request.transport:
                self._request.transport.abort()
            raise asyncio.CancelledError from None


def _drain(builder: ResponseBuilder, chunks: list[ChoiceChunk]) -> bytes:
    """Encode the buffered chunks as events, and empty the buffer."""
    data = _events(event for chunk in chunks for event in builder.events(chunk))
    chunks.clear()
    return data


def _events(documents: Iterable[Json]) -> bytes:
    return "".join(f"data: {json.dumps(document)}\n\n" for document in documents).encode()
