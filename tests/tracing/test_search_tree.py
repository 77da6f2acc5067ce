"""The search tree that is rebuilt from a trace's spans."""

import asyncio
import re
from dataclasses import replace

import pytest

from scaffolding import ConfigError, Trace, WorkerError
from scaffolding.controllers import BeamSearch, BestOfN, MajorityVote
from scaffolding.tracing.search_tree import SearchTree

from tests.tracing.helpers import SEARCH, search, stored_trace, trace_of


def outline(trace):
    tree, lines, pending = SearchTree(trace.spans), [], [(0, 0)]
    while pending:
        row, depth = pending.pop()
        span, state = trace.spans[row], tree.state(trace.spans[row])
        words = span.text if span.kind == "generate" else span.name
        lines.append("  " * depth + f"{words} [{state}]".removesuffix(" [ok]").strip())
        pending += [(child, depth + 1) for child, parent in reversed(tree.parents.items()) if parent == row]
    return lines


def test_searches_in_a_vote_each_keep_their_tree():
    first, second = SEARCH, [line.replace(" [winner]", "") for line in SEARCH]
    trace = search(MajorityVote(BeamSearch(n=4, branching=2, step=";"), n=2))
    assert outline(trace) == ["MajorityVote", *("  " + line for line in first + second)]


def test_controllers_that_wrap_one_sample_get_no_row():
    trace = trace_of(MajorityVote(BestOfN(n=2), n=2), lambda task: "{}{}".format(*task.path), lambda c: int(c.text))
    assert outline(trace) == ["MajorityVote", "  BestOfN", "    00", "    01 [winner]", "  BestOfN", "    10", "    11"]


def test_a_users_own_controller_shows_its_probes_replies_and_losses():
    async def mine(ctx, prompt):
        async with ctx.stream(prompt) as stream:
            await anext(stream)
            left = stream.candidate
        await ctx.run(lambda ctx, x: asyncio.sleep(0, x), left)
        first = await ctx.generate(prompt, stop=";")
        await ctx.generate(first.append("So far:"), max_tokens=1)
        await ctx.generate(first, stop=";")
        await ctx.generate(first.reply("Sure?"), max_tokens=1)
        await ctx.gather(lambda ctx, x: ctx.generate(x), [first, first])
        raise ValueError("a bug")

    script = ["x " * 500, "one;", "probe on", "open;", "yes it is", WorkerError("no memory"), "done"]
    lines = outline(trace_of(mine, script))
    assert re.fullmatch(r"  (x )+ \[pruned\]", lines.pop(1))
    assert lines == [
        "mine [failed]",
        "  one;",
        "    probe  [probe]",
        "    open;",  # the search was stopped before it went deeper, so this step had not lost
        "    yes  [cut off]",
        "    [failed]",
        "    done",
    ]


def test_a_failure_in_a_branchs_own_code_keeps_its_row():
    async def checked(ctx, prompt):
        candidate = await ctx.generate(prompt)
        if candidate.answer is None:
            raise WorkerError("no answer")
        return candidate

    lines = outline(trace_of(MajorityVote(checked, n=2), ["I cannot tell.", "4"]))
    assert lines == ["MajorityVote", "  checked [failed]", "    I cannot tell.", "  4 [winner]"]


@pytest.mark.parametrize("damage", [{"id": 9}, {"parent": 3}, {"source": 3}, {"source": -1}, {"among": (99,)}])
def test_a_damaged_trace_is_refused(damage, tmp_path):
    spans = list(trace_of(MajorityVote(n=2), "4").spans)
    spans[3] = replace(spans[3], **damage)
    with pytest.raises(ConfigError, match="damaged: span 3"):
        Trace(spans=tuple(spans)).save(tmp_path / "trace.html")
    assert list(tmp_path.iterdir()) == []


def test_a_stored_trace_has_calls_under_their_turns():
    spans = stored_trace("trace-v1-tools.json").spans
    tree, calls = SearchTree(spans), [span for span in spans if span.kind == "tool"]
    assert [(span.name, span.text, span.id in tree.winning) for span in calls] == [
        ("add", "5", True),
        ("add", "5", False),
    ]
    assert [spans[tree.parents[span.id]].path for span in calls] == [(0, 0, 0), (1, 0, 0)]
