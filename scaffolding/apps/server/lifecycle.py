"""The life of a server: start the workers, listen, drain, close."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web
from aiohttp.http import HttpProcessingError

from scaffolding.apps.server.app import Api
from scaffolding.apps.server.settings import Settings
from scaffolding.scaffold import Scaffold

_BACKLOG = 2048  # connections; past it, a burst of clients waits a second for TCP to try again
_LAST_WORDS = 1.0  # seconds that requests get to send their errors, once the scaffold has closed


def _our_fault(record: logging.LogRecord) -> bool:
    """A client that sends broken HTTP gets a 400. Its error quotes the line, which may hold the key."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


logger = logging.getLogger(__name__)
logger.addFilter(_our_fault)


@asynccontextmanager
async def serving(scaffold: Scaffold, settings: Settings, bound: socket.socket) -> AsyncIterator[Api]:
    """Serve on a bound socket. Leaving the block drains; leaving it by an exception ends the requests at once."""
    async with scaffold:
        api = Api(scaffold, settings)
        runner = web.AppRunner(
            api.application(), handler_cancellation=True, access_log=None, logger=logger, shutdown_timeout=_LAST_WORDS
        )
        await runner.setup()
        try:
            site = web.SockSite(runner, bound, backlog=_BACKLOG)
            await site.start()
            yield api
            api.admission.closed = True
            await site.stop()
            with suppress(TimeoutError):
                await asyncio.wait_for(api.admission.idle.wait(), settings.drain_seconds)
        finally:
            await scaffold.close()
            await runner.cleanup()
