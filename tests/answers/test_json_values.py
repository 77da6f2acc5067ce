"""Votes by parsed value and by one field."""

import json
import threading
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scaffolding import ConfigError, Scaffold
from scaffolding.answers import Json, equivalent, extract
from scaffolding.controllers import MajorityVote
from scaffolding.testing import ScriptedWorker


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (' {"b": [1.0, 1e2, -0.0, 0.50],\n "a": "\\u00e9"} ', '{"a":"é","b":[1,100,0,0.5]}'),
        ("null", "null"),
        ("12345678901234567890123456789012345678901", "12345678901234567890123456789012345678901"),
        ("10e999999999", "1e1000000000"),
        ('"\\ud800"', '"\\ud800"'),
        ('{"a": "<think> [THINK] <|im_end|>"}', '{"a":"<think> [THINK] <|im_end|>"}'),
        ('<think>{"a": 1}</think>\n{"a": "<think>"}', '{"a":"<think>"}'),
        ('First\n```\n[1]\n```\nor rather\n```json\n{"a": 2}\n```\nDone.', '{"a":2}'),
        ('```\n[1]\n```\nor rather\n```json\n{"a": 2', None),
        ('<think>{"a": 1}', None),
        ('{"a": {"b": 1}', None),
        ('It is {"a": 1}', None),
        ("{'a': 1}", None),
        ("[NaN]", None),
        ("", None),
        pytest.param("[" * 100 + "]" * 100, "[" * 100 + "]" * 100, id="deepest"),
        pytest.param("[" * 101 + "]" * 101, None, id="too deep"),
        pytest.param("[" * 400_000 + "]" * 400_000, None, id="far too deep"),
        pytest.param(f'"{"a" * 1_000_000}"', None, id="too long"),
        pytest.param("1e" + "9" * 5000, None, id="long exponent"),
    ],
)
def test_extraction(text, answer):
    assert extract(text, "json") == answer


@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        ('{"a": 1, "b": 2}', '{"b":2.0,"a":1}', True),
        ("true", "1", False),
        ("[false]", "[0]", False),
        ('"1"', "1", False),
        ("[1, 2]", "[2, 1]", False),
        ("9007199254740993", "9007199254740992.0", False),
        ('"Paris"', "Paris", True),
        ('"Paris"', "paris", False),
    ],
)
def test_equivalence(a, b, same):
    assert (equivalent(a, b, "json"), equivalent(b, a, "json")) == (same, same)


@given(st.integers(-(10**40), 10**40), st.integers(-80, 80))
def test_a_number_keeps_its_value_and_has_one_spelling(digits, power):
    number = Decimal(f"{digits}e{power}")
    answer = extract(f"{digits}e{power}", "json")
    assert json.loads(answer, parse_float=Decimal) == number
    assert extract(f"{number:f}", "json") == answer


@pytest.mark.parametrize(
    ("field", "answer"),
    [("a.1.b", "2"), ("a.0", "null"), ("7", '"x"'), ("a.2", None), ("a.b", None), ("7.0", None), ("a.1.b.0", None)],
)
def test_a_field(field, answer):
    text = '{"a": [null, {"b": 2.0}], "7": "x"}'
    assert extract(text, Json(field=field)) == extract(text, f"json:{field}") == answer


@pytest.mark.parametrize("field", ["", "a..b", 3])
def test_a_bad_field(field):
    with pytest.raises(ConfigError, match="joined by dots"):
        Json(field)


def test_only_a_value_with_a_visible_end_survives_a_cut():
    assert [Json().extract(text, cut_off=True) for text in ("12", "[12", "[12]")] == [None, None, "[12]"]


async def test_votes_group_by_value_or_field_without_a_thread(monkeypatch):
    script = ['{"n": true}', '{"n": 1, "why": "a"}', '{"n": 1', '{ "n":true }', '{"n": 1.0}', '{"why": "b", "n": 1}']
    monkeypatch.delattr(threading.Thread, "start")
    async with Scaffold(ScriptedWorker(script)) as scaffold:
        whole = await scaffold.run(MajorityVote(n=6), "Q", kind="json")
        part = await scaffold.run(MajorityVote(n=6), "Q", kind=Json(field="n"))
    assert whole.answer == '{"n":true}'
    assert (part.answer, part.text) == ("1", script[1])
    assert [candidate.answer for candidate in part.candidates] == ["true", "1", None, "true", "1", "1"]
