"""An event loop on a thread of its own, for callers that cannot await: plain scripts, and notebooks."""

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from scaffolding.errors import ConfigError

T = TypeVar("T")


class BackgroundLoop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="scaffolding-loop", daemon=True)
        self._thread.start()

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` on the loop and block until it ends. Ctrl-C cancels it."""
        if threading.current_thread() is self._thread:
            work.close()
            raise ConfigError("A controller or an async reward cannot block on its own scaffold: await it instead.")
        outcome = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return outcome.result()
        finally:
            outcome.cancel()

    def stop(self) -> None:
        self.wait(self._loop.shutdown_asyncgens())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
