"""The page of a trace, in real Chromium."""

import asyncio
import math
import re
from dataclasses import replace

import pytest

from scaffolding import Budget, Candidate, Trace, WorkerError
from scaffolding.controllers import Agent, MajorityVote, WithAdapters
from scaffolding.testing import ScriptedWorker

from tests.support.browser import browse, chromium
from tests.tools.helpers import add, asking, call
from tests.tracing.helpers import SEARCH, search, stored_trace, trace_of

HOSTILE = (
    '</script><script>alert(1)</script><!--<script><img src="x.png" onerror="alert(2)"></style></title>'
    '<a href="javascript:alert(3)">&lt;</a> $run ${script} \\u003c \u202eevil\x00\ud800 😀'
)
HOSTILE_ESCAPED = HOSTILE.replace("\u202e", r"\u202e").replace("\x00", r"\u0000").replace("\ud800", r"\ud800")
MARKUP = "<img src=x onerror=alert(1)>"
ROWS = """rows => rows.map(row => "  ".repeat(row.ariaLevel - 1) + row.querySelector(".words").textContent
    + (row.querySelector(".state") ? ` [${row.querySelector(".state").textContent}]` : ""))"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def opened(browser, tmp_path):
    def opened(trace, **options):
        trace.save(tmp_path / "trace.html")
        return browse(tmp_path / "trace.html", browser=browser, **options)

    return opened


def rows(page, selector=""):
    return [re.sub(r"\s+$", "", row) for row in page.locator(f"[role=treeitem]{selector}").evaluate_all(ROWS)]


def current(page):
    (row,) = rows(page, "#" + page.get_attribute("#tree", "aria-activedescendant"))
    return row.strip()


def test_a_search_reads_as_a_tree_and_works_from_the_keyboard(opened):
    trace = search()
    with opened(trace) as page:
        assert rows(page) == SEARCH
        assert page.inner_text("h1") == "Q" and page.inner_text("#outcome") == "Answer: 3"
        assert page.locator(".row .score").all_inner_texts()[:5] == ["1.500", "0.900", "0.300", "0.400", "0.200"]
        totals = " ".join(page.inner_text("#totals").split())
        assert totals.startswith("Samples 12 Pruned 4 Tokens 16 Prompt tokens 20 (0 cached) Scores 12")
        assert totals.endswith(f"Seed {trace.seed}")
        path = ["BeamSearch", "  c;", "    b;", "      is 3 [winner]"]
        assert rows(page, ".winning") == path

        for _ in range(7):  # the question, the outcome, four tools, the tree
            page.keyboard.press("Tab")
        walk = [("ArrowDown", "a;"), ("ArrowLeft", "a;"), ("ArrowDown", "b; [pruned]"), ("ArrowDown", "c;")]
        walk += [("ArrowRight", "b;"), ("ArrowLeft", "b;"), ("ArrowLeft", "c;"), ("End", "d; [pruned]")]
        for key, reached in walk:
            page.keyboard.press(key)
            assert current(page) == reached, key
        assert len(rows(page)) == len(SEARCH) - 4

        page.click("#to-winner")  # it is inside a folded row
        assert current(page) == "is 3 [winner]" and page.inner_text("#details .prose") == "c;b;is 3"
        page.select_option("#view", "winner")
        assert rows(page) == path
        page.select_option("#view", "calls")
        assert current(page) == "is 3 [winner]" and "    Score by reward" in rows(page)
        page.select_option("#view", "search")
        page.fill("#find", "PRUNED")
        page.keyboard.press("Enter")
        assert (page.inner_text("#found"), current(page)) == ("1 of 4", "a; [pruned]")
        page.click("#fold")
        assert rows(page) == [line for line in SEARCH if not line.startswith("   ")]


@pytest.mark.slow
def test_the_timeline_is_to_scale(opened):
    trace = trace_of(MajorityVote(n=2), ["1", "2"])
    times = [(0, 10), (0, 4), (1, 4), (5, 10), (5, 10)]
    spans = [replace(span, start=a, end=b) for span, (a, b) in zip(trace.spans, times, strict=True)]
    with opened(Trace(spans=tuple(spans))) as page:
        whole, *bars = [bar.bounding_box() for bar in page.locator(".bar").all()]
        shares = [share / whole["width"] for bar in bars for share in (bar["x"] - whole["x"], bar["width"])]
        assert shares == pytest.approx([0.1, 0.3, 0.5, 0.5], abs=0.01)


@pytest.mark.slow
def test_the_details_rebuild_the_text_across_edits(opened):
    async def edit(ctx, prompt):
        two = await ctx.generate(await ctx.generate(prompt))
        three = await ctx.generate(two.model_copy(update={"text": two.text[:2]}).append("<ins>"))
        return await ctx.generate(three.model_copy(update={"text": three.text[:-1]}))

    with opened(trace_of(edit, ["😀😀😀", "two", "th😀e", "four"])) as page:
        page.click("#to-winner")
        assert page.inner_text("#details .prose") == "😀😀<ins>th😀four"


@pytest.mark.slow
def test_lost_work_is_marked(opened):
    async def impatient(ctx, prompt):
        slow = asyncio.create_task(ctx.generate(prompt))
        await asyncio.sleep(0)
        await ctx.gather(lambda ctx, x: ctx.generate(x, max_tokens=5), [prompt] * 2)
        slow.cancel()
        await ctx.run(MajorityVote(n=2), prompt, max_tokens=1, budget=Budget(tokens=1))
        raise WorkerError("gave up")

    replies = iter([asyncio.Event().wait, lambda: WorkerError("no memory"), lambda: "4", lambda: "5"])
    with opened(trace_of(impatient, lambda task: next(replies)())) as page:
        assert page.inner_text("#outcome") == "The run failed with WorkerError: gave up"
        assert rows(page) == [
            "impatient WorkerError: gave up [failed]",
            "  no text [cancelled]",
            "  WorkerError: no memory [failed]",
            "  4",
            "  MajorityVote",
            "    5",
            "    never reached a worker [out of budget]",
        ]


def test_hostile_text_stays_text(opened, tmp_path):
    async def controller(ctx, prompt):
        first = await ctx.generate(prompt)
        both = await ctx.gather(lambda ctx, x: ctx.generate(x), [first.append(HOSTILE), first])
        replied = await ctx.generate(first.reply(HOSTILE))
        for candidate in (first, *both, replied):
            await ctx.score(candidate)
        return first.model_copy(update={"answer": HOSTILE, "score": math.nan})

    controller.__name__ = HOSTILE
    scores = iter([math.nan, math.inf, -math.inf])
    script = [HOSTILE, HOSTILE, WorkerError(HOSTILE), HOSTILE]
    trace = trace_of(controller, script, lambda _: next(scores), prompt=HOSTILE, kind="text")
    with opened(trace) as page:
        assert page.text_content("h1") == HOSTILE_ESCAPED
        assert page.text_content("#outcome") == f"Answer: {HOSTILE_ESCAPED}"
        assert page.locator(".row .score").all_inner_texts() == ["NaN", "NaN", "Infinity", "", "-Infinity"]
        for view in ("search", "calls"):
            page.select_option("#view", view)
            for index in range(len(rows(page))):
                page.locator(".row .words").nth(index).click()
                assert HOSTILE_ESCAPED in page.text_content("#details")
                assert page.locator("img, a, [onerror]").count() == 0 and page.locator("script").count() == 2
                assert "\u202e" not in page.text_content("main") + page.title()
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    trace.save(tmp_path / "trace.json")
    stored = Trace.model_validate_json((tmp_path / "trace.json").read_bytes())
    assert stored.question == HOSTILE.replace("\ud800", r"\ud800") and math.isnan(stored.spans[0].score)


@pytest.mark.slow
def test_the_policy_would_stop_markup_that_got_through(browser, tmp_path):
    path = tmp_path / "trace.html"
    search().save(path)
    path.write_text(
        path.read_text("utf-8").replace("<main>", "<script>document.body.id = 'ran'</script><main>"), "utf-8"
    )
    with pytest.raises(AssertionError, match="Content Security Policy"), browse(path, browser=browser) as page:
        ran = page.get_attribute("body", "id")
    assert ran is None


async def wide(ctx, prompt):
    return (await ctx.gather(lambda ctx, x: ctx.generate(x), [prompt] * 5000))[-1]


async def deep(ctx, prompt):
    path = Candidate(prompt=prompt)
    for _ in range(5000):
        path = await ctx.generate(path, stop=";")
    return path


@pytest.mark.slow
@pytest.mark.parametrize(("controller", "level", "steps"), [(wide, 2, 1), (deep, 5001, 5000)])
def test_five_thousand_nodes(opened, controller, level, steps):
    class Unread:
        extract = equivalent = staticmethod(lambda *_: None)

    with opened(trace_of(controller, lambda task: f"s{task.path[0]};", kind=Unread())) as page:
        page.press("#tree", "End")
        assert current(page) == "s4999; [winner]"
        row = page.locator("[aria-selected=true]")
        assert row.get_attribute("aria-level") == str(level)
        assert row.locator(".words").evaluate("words => words.scrollWidth <= words.clientWidth")
        assert page.inner_text("#details .prose").count(";") == steps
        assert page.locator("#details .step").all_inner_texts() == ["s4999;"] * (steps > 1)
        page.fill("#find", "s2500;")
        assert current(page) == "s2500;"
        page.evaluate("document.getElementById('tree').scrollTop = 1000 * 26")
        page.get_by_role("treeitem").filter(has_text="s1005;").wait_for()
        assert len(rows(page)) < 50


@pytest.mark.slow
@pytest.mark.parametrize(("name", "count"), [("trace-v1.json", 0), ("trace-v1-search.json", 1)])
def test_stored_traces_become_pages(opened, name, count):
    trace = stored_trace(name)
    with opened(trace, width=420) as page:
        assert page.locator(".row.generate").count() == sum(span.kind == "generate" for span in trace.spans) > 0
        assert page.locator(".row[data-state=winner]").count() == count
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.slow
def test_a_saved_trace_and_its_page_name_each_samples_adapter(opened, tmp_path):
    worker = ScriptedWorker("It is 4")
    worker.capabilities = worker.capabilities.model_copy(update={"adapters": ("math",)})
    trace_of(MajorityVote(WithAdapters(names=[None, "math"]), n=2), worker).save(tmp_path / "trace.json")
    trace = Trace.model_validate_json((tmp_path / "trace.json").read_bytes())
    assert [span.adapter for span in trace.spans if span.kind == "generate"] == [None, "math"]
    with opened(trace) as page:
        for index, shown in enumerate([[], ["math"]]):
            page.locator(".row.generate").nth(index).click()
            assert page.locator("dt:text-is('Adapter') + dd").all_text_contents() == shown


@pytest.mark.slow
def test_an_empty_trace_is_a_page_too(opened):
    with opened(Trace()) as page:
        page.press("#tree", "ArrowDown")
        page.click("#fold")
        page.fill("#find", "x")
        assert page.inner_text("#outcome") == "Nothing ran."


@pytest.mark.slow
def test_the_page_shows_tool_calls_as_text(opened):
    def echo(text: str):
        return text

    worker = asking(call("echo", text=MARKUP), call(MARKUP), call("add", a=2, b=3))
    with opened(trace_of(MajorityVote(Agent(tools=[add, echo]), n=2), worker)) as page:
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


def test_a_stored_trace_with_every_field_shows_them(opened):
    with opened(stored_trace("trace-v1-every-field.json")) as page:
        assert (page.inner_text("h1"), page.inner_text("#outcome")) == ("What is 2 + 3?", "Answer: 5")
        assert page.eval_on_selector_all("#images img", "all => all.map(each => each.naturalWidth)") == [2]
        assert rows(page) == [
            "checked",
            "  calls add",
            '    add {"a": 2, "b": 3} → 5',
            "    reply: It is 6, no…",
            "      . Wait, it is 5 [winner]",
            "      reply: WorkerError: out of memory [failed]",
            "      reply: It is 7",
        ]
        assert page.locator(".row .score").all_inner_texts() == ["0.750", "", "", "", "0.750", "", "NaN"]
        totals = " ".join(page.inner_text("#totals").split())
        assert "Prompt tokens 22 (8 cached) Scores 2 Reward tokens 14 Tool calls 1" in totals
        assert totals.endswith(f"Seed {2**62 + 1}")
        page.locator(".row.generate").first.click()
        assert "Adapter math Attempts 2" in " ".join(page.inner_text("#details dl").split())
        page.click("#to-winner")
        assert page.locator("#details .prose").last.inner_text() == "It is 6. Wait, it is 5"
