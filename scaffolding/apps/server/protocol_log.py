"""What aiohttp may log about a connection."""

import logging

from aiohttp import web
from aiohttp.http import HttpProcessingError


def _our_fault(record: logging.LogRecord) -> bool:
    """A client that sends broken HTTP gets a 400. Its error quotes the line, which may hold the key."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


logger = logging.getLogger(__name__)
logger.addFilter(_our_fault)
