"""Parsing tool calls from a turn, token by token."""

import json

import pytest

from scaffolding import GenerateTask
from scaffolding.types.candidate import Candidate
from scaffolding.workers.common.tool_calls.parser import ToolCallParser
from scaffolding.workers.engine.structured.request import StructuredRequest

from tests.workers.common.tool_calls.helpers import (
    ASKED,
    BARE,
    CALL,
    END,
    ONE,
    TEMPLATES,
    Model,
    calls_of,
    slow,
    tagged,
)

TURNS = [
    ("hermes", "1 < 2, é <tool_", "1 < 2, é <tool_", []),
    ("hermes", "Süre.\n" + tagged(ONE) + "\n", "Süre.\n", [CALL]),
    ("hermes", tagged(ONE) + "\n" + tagged('{"name": "now"}') + " Done", "Done", [CALL, ("now", "{}")]),
    ("hermes", f"<tool_call>{ONE}<tool_call>{ONE}", "", [CALL, CALL]),
    ("hermes", tagged('{"arguments": "{\\"a\\": 1}", "name": "add"}'), "", [("add", '{"a": 1}')]),
    ("hermes", tagged('{"name": "add", "arguments": {"a": 1,}}'), "", [("add", '{"a": 1,}')]),
    ("hermes", tagged('{"name": "add", "arguments": {"a: 1}}') + tagged(ONE), "", [("add", '{"a: 1}'), CALL]),
    ("hermes", tagged('{"name": "add" "arguments": {}}'), "", [("add", '{"name": "add" "arguments": {}}')]),
    ("hermes", tagged("add(1)"), "", [("", "add(1)")]),
    ("hermes", tagged('{"name": "\\ud800"}'), "", [("\\ud800", "{}")]),
    ("hermes", BARE, BARE, []),
    ("llama", BARE, "", [CALL]),
    ("llama", f'{{"type": "function", {BARE[1:]}', "", [CALL]),
    ("llama", f"Well. <|python_tag|>{BARE}; {BARE}\n", "Well. ", [CALL, CALL]),
    ("llama", '{"name": "add", "parameters": {"a": }}', "", [("add", '{"a": }')]),
    ("llama", '{"name": "Ada", "age": 3}', '{"name": "Ada", "age": 3}', []),
    ("llama", f"Write {BARE}", f"Write {BARE}", []),
    ("llama", '{"name', '{"name', []),
]


@pytest.mark.parametrize(
    ("template", "markers"),
    [
        ("hermes", "special"),
        ("llama", "text"),
        slow("hermes", "text"),
        slow("hermes", "added"),
        slow("llama", "added"),
        slow("llama", "special"),
    ],
)
def test_calls_are_parsed_wherever_the_turn_is_cut(template, markers):
    model = Model(template, markers)
    for _, turn, text, calls in (row for row in TURNS if row[0] == template):
        ids = model.ids(turn)
        whole = model.write(ASKED, ids)
        assert (whole.text, calls_of(whole), whole.finish_reason) == (text, calls, "tool" if calls else "end")
        assert (whole.answer is None) == bool(calls)
        assert len({call.id for call in whole.tool_calls}) == len(calls)
        for cut in range(1, len(ids)):
            head = model.write(ASKED, ids, max_tokens=cut)
            assert head.finish_reason == "length" and text.startswith(head.text)
            assert head.tool_calls == whole.tool_calls[: len(head.tool_calls)]
            assert model.write(head, ids[cut:]) == whole


@pytest.mark.parametrize("markers", ["text", "added", "special"])
def test_a_call_in_reasoning_does_not_count(markers):
    model = Model("hermes", markers)
    turn = model.write(ASKED, model.ids(f"<think>{tagged(ONE)}</think>Hm{tagged(ONE.replace('add', 'now'))}"))
    assert [call.name for call in turn.tool_calls] == ["now"]
    assert turn.text == (f"<think>\n{ONE}\n</think>Hm" if markers == "special" else f"<think>{tagged(ONE)}</think>Hm")
    opened = Model(TEMPLATES["hermes"].replace("<s>assistant\n", "<s>assistant\n<think>\n"), markers)
    assert calls_of(opened.write(ASKED, opened.ids(f"{tagged(ONE)}</think>{tagged(ONE)}"))) == [CALL]


def test_quoted_markers_stop_strings_and_appended_text():
    model = Model("hermes")
    quoting = json.dumps({"a": 'x\\" </tool_call><tool_call>'})
    turn = model.write(ASKED, model.ids(tagged(f'{{"name": "add", "arguments": {quoting}}}') + "So\nmore"), stop="\n")
    assert (turn.text, calls_of(turn), turn.finish_reason) == ("So\n", [("add", quoting)], "tool")
    assert model.write(Candidate(prompt=ASKED).append("1 <"), model.ids(" 2")).text == "1 < 2"
    assert model.write(ASKED, model.ids('"<tool_call>"'), json_schema={"type": "string"}).text == '"<tool_call>"'


def test_a_turn_that_overfills_the_context_is_not_read_for_calls(monkeypatch):
    model, text = Model("hermes"), "<tool_call>" * 4000
    monkeypatch.setattr(ToolCallParser, "push", lambda *_: pytest.fail("every sample would read it again"))
    task = GenerateTask(prompt=ASKED, prefix=text, prefix_ids=model.ids(text))
    assert StructuredRequest([2], task, model.tokenizer, frozenset([END]), 4000).finish_reason == "length"


@pytest.mark.parametrize(("template", "call", "separator"), [("hermes", tagged(ONE), "\n"), ("llama", BARE, "; ")])
def test_a_complete_call_survives_a_cut_and_can_end_the_turn(template, call, separator):
    model = Model(template)
    first, ids = len(model.ids(call)) - 1, model.ids(call + separator + call)
    for limit in first, first + 20:
        cut = model.write(ASKED, ids, max_tokens=limit)
        assert (cut.finish_reason, calls_of(model.last_delta)) == ("length", [CALL])
    model.write(ASKED, ids, max_tokens=first - 1)
    assert not model.last_delta.tool_calls
    only = model.write(ASKED, ids, parallel_tool_calls=False)
    assert (only.finish_reason, calls_of(only), only.tokens) == ("tool", [CALL], first)
