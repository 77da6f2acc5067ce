"""A local HTML file in real, headless Chromium.

    def test_the_page(tmp_path):
        with browse(tmp_path / "report.html") as page:  # a page of Playwright's sync API
            assert page.locator("h1").inner_text() == "Report"

Use it in plain tests, not async ones. Playwright runs an event loop on this thread until the block ends, so call
`asyncio.run` and the command line before the block.
"""

import shutil
from contextlib import contextmanager, nullcontext
from pathlib import Path

from tests.support import missing, need_module

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--disable-gpu",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@contextmanager
def chromium():
    """A browser that several `browse` blocks can share, which saves starting one for each."""
    need_module("playwright")
    program = next(filter(None, map(shutil.which, _NAMES)), None) or missing("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=_FLAGS) as browser:
        yield browser


@contextmanager
def browse(path, *, browser=None, width=1280, height=800, **options):
    """Open `path` in a fresh context of `browser`, or of a new browser. `options` go to Playwright's `new_context`.

    When the block ends, the test fails if there was any console error, uncaught exception, dialog, popup or request.
    """
    address, faults = Path(path).resolve().as_uri(), []

    def on_request(route):
        if route.request.url.partition("#")[0] == address:
            route.continue_()
        else:
            faults.append(f"request: {route.request.url}")
            route.abort()

    def on_dialog(dialog):
        faults.append(f"dialog: {dialog.message}")
        dialog.dismiss()

    def on_console(message):
        if message.type == "error":  # Chromium also reports Content Security Policy violations this way.
            faults.append(f"console: {message.text}")

    with (
        nullcontext(browser) if browser else chromium() as browser,
        browser.new_context(viewport={"width": width, "height": height}, offline=True, **options) as context,
    ):
        context.route(lambda _: True, on_request)
        page = context.new_page()
        page.on("console", on_console)
        page.on("dialog", on_dialog)
        page.on("pageerror", lambda error: faults.append(f"exception: {error}"))
        page.on("popup", lambda popup: faults.append(f"popup: {popup.url}"))
        page.on("websocket", lambda socket: faults.append(f"request: {socket.url}"))
        page.goto(address, timeout=120_000)
        yield page
        # Wait for one frame, so that late events have arrived.
        page.screenshot(clip={"x": 0, "y": 0, "width": 1, "height": 1})
    assert not faults, "\n".join(faults)
