"""The checks in `browse`, which every page test relies on, do fail on a faulty page."""

import asyncio

import pytest

from tests.support.browser import browse

pytestmark = pytest.mark.slow


def test_a_quiet_page_passes_and_leaves_no_event_loop_behind(tmp_path):
    (tmp_path / "a page.html").write_text("<h1>x</h1><script>document.querySelector('h1').append(6 * 7)</script>")
    with browse(tmp_path / "a page.html") as page:
        assert page.locator("h1").inner_text() == "x42"
    assert asyncio.run(asyncio.sleep(0, "ran")) == "ran"


def test_each_kind_of_noise_fails(tmp_path):
    (tmp_path / "page.html").write_text(
        '<img src="other.png"><img src="http://127.0.0.1/dot.png">'
        "<script>console.error('logged'); alert('asked'); throw new Error('thrown')</script>"
    )
    with pytest.raises(AssertionError) as caught, browse(tmp_path / "page.html"):
        pass
    for fault in (
        "other.png",
        "request: http://127.0.0.1/dot",
        "console: logged",
        "dialog: asked",
        "exception: thrown",
    ):
        assert fault in str(caught.value)
