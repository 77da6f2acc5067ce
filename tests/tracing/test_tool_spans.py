"""Tool calls in stored traces and on their page."""

import asyncio

from scaffolding import Trace
from scaffolding.controllers import Agent, MajorityVote
from scaffolding.tracing.search_tree import SearchTree

from tests.support import ROOT
from tests.support.browser import browse
from tests.tools.helpers import add, asking, call, run

MARKUP = "<img src=x onerror=alert(1)>"


def test_a_stored_trace_has_calls_under_their_turns():
    spans = Trace.model_validate_json((ROOT / "tests/fixtures/trace-v1-tools.json").read_bytes()).spans
    tree, calls = SearchTree(spans), [span for span in spans if span.kind == "tool"]
    assert [(span.name, span.text, span.id in tree.winning) for span in calls] == [
        ("add", "5", True),
        ("add", "5", False),
    ]
    assert [spans[tree.parents[span.id]].path for span in calls] == [(0, 0, 0), (1, 0, 0)]


def test_the_page_shows_calls_as_text(tmp_path):
    def echo(text: str):
        return text

    worker = asking(call("echo", text=MARKUP), call(MARKUP), call("add", a=2, b=3))
    asyncio.run(run(MajorityVote(Agent(tools=[add, echo]), n=2), worker)).trace.save(tmp_path / "run.html")
    with browse(tmp_path / "run.html") as page:
        assert "Tool calls 4" in " ".join(page.locator("#totals").inner_text().split())
        assert page.locator(".row.generate .words").first.inner_text() == f"calls echo, {MARKUP}, add"
        rows = page.locator(".row.tool")
        assert [row.get_attribute("data-state") for row in rows.all()] == ["ok", "failed", "ok"] * 2
        assert rows.nth(2).locator(".words").inner_text() == 'add {"a": 2, "b": 3} → 5'
        rows.first.click()
        assert page.locator("#details h3").all_inner_texts() == ["Arguments", "Result"]
        assert page.locator("#details .prose").last.inner_text() == MARKUP
        page.select_option("#view", "winner")
        assert rows.count() == 3
