"""Traces that earlier releases wrote open with nothing lost."""

import json

import pytest
from pydantic import ValidationError

from scaffolding import Trace

from tests.tracing.helpers import FIXTURES, stored_trace

EVERY_FIELD = "trace-v1-every-field.json"  # `Trace.save` of 0.1.0 wrote it, from a run that uses each field of a span.


@pytest.mark.parametrize("name", ["trace-v1.json", "trace-v1-search.json", "trace-v1-tools.json", EVERY_FIELD])
def test_every_stored_field_survives_opening_and_saving(name, tmp_path):
    stored_trace(name).save(tmp_path / "again.json")
    stored, again = (json.loads(path.read_bytes()) for path in (FIXTURES / name, tmp_path / "again.json"))
    for before, after in zip(stored.pop("spans"), again.pop("spans"), strict=True):
        assert before.items() <= after.items()
    assert stored.items() <= again.items()


def test_the_fullest_fixture_has_a_value_in_every_field():
    stored = json.loads((FIXTURES / EVERY_FIELD).read_bytes())
    spans = stored["spans"]
    assert all(stored.values()) and "images" in stored
    assert {span["kind"] for span in spans} == {"controller", "generate", "score", "tool"}
    assert [field for field in spans[0] if not any(span[field] for span in spans)] == []


def test_an_unknown_version_is_refused():
    with pytest.raises(ValidationError, match="version"):
        Trace.model_validate_json('{"version": 99}')
