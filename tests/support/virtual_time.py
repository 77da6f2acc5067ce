"""An event loop whose clock jumps to the next timer, so that tests of minutes of waiting take no time."""

import asyncio
import selectors


class _Selector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        if timeout is None:  # Only another thread can make progress.
            return super().select()
        self.now += timeout + 1e-6
        return super().select(0)


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _Selector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now


def in_virtual_time(work):
    with asyncio.Runner(loop_factory=_Loop) as runner:
        return runner.run(work)


def now():
    return asyncio.get_running_loop().time()
