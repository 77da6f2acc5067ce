"""A reply as server-sent events."""

import asyncio
import json
from collections.abc import Iterable

from aiohttp import web

from scaffolding.apps.server.choices import Piece
from scaffolding.apps.server.errors import translated
from scaffolding.apps.server.protocol.responses import Json, Reply
from scaffolding.apps.server.runner import Runner
from scaffolding.apps.server.settings import Settings
from scaffolding.concurrency import cancel_and_wait

# The last of these asks a proxy such as nginx to pass each event on at once.
_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class EventStream(web.StreamResponse):
    """Its headers wait for the first output or keep-alive, so that a failure before then has its own status."""

    def __init__(self, request: web.Request, settings: Settings) -> None:
        super().__init__(headers=_HEADERS)
        self.outcome = 200  # the status that it would have had, if its headers could have waited for the end
        self._request = request
        self._settings = settings

    async def relay(self, runner: Runner, reply: Reply) -> None:
        pieces: list[Piece] = []  # the run never waits for the client; its token limit bounds this
        news = asyncio.Event()

        def send(piece: Piece) -> None:
            pieces.append(piece)
            news.set()

        run = asyncio.create_task(runner.generate(reply.job, send))
        run.add_done_callback(lambda _: news.set())
        try:
            while not run.done():
                try:
                    async with asyncio.timeout(self._settings.keep_alive_seconds):
                        await news.wait()
                except TimeoutError:
                    await self._send(b": keep-alive\n\n")
                    continue
                news.clear()
                if not run.done():
                    await self._send(_chunks(reply, pieces))
        finally:
            await cancel_and_wait([run])

        try:
            usages = run.result()
        except Exception as error:
            if not self.prepared:
                raise
            failure = translated(error)
            self.outcome = failure.status
            await self._send(_chunks(reply, pieces) + _events([failure.body()]))
        else:
            usage = [reply.document([], usages)] if reply.job.body.stream_options.include_usage else []
            await self._send(_chunks(reply, pieces) + _events(usage) + b"data: [DONE]\n\n")

    async def _send(self, data: bytes) -> None:
        try:
            async with asyncio.timeout(self._settings.patience_seconds):
                await self.prepare(self._request)
                await self.write(data)
        except (TimeoutError, ConnectionError):  # the client has gone, or has stopped reading
            if self._request.transport:
                self._request.transport.abort()
            raise asyncio.CancelledError from None


def _chunks(reply: Reply, pieces: list[Piece]) -> bytes:
    """Takes the pieces out of the list."""
    data = _events(reply.document([piece]) for piece in pieces)
    pieces.clear()
    return data


def _events(documents: Iterable[Json]) -> bytes:
    return "".join(f"data: {json.dumps(document)}\n\n" for document in documents).encode()
