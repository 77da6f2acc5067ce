"""One HTML file: the markup, style and script beside this module, and a run's data."""

import base64
import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from importlib.resources import files
from string import Template
from typing import Any

from scaffolding.tracing.search_tree import SearchTree
from scaffolding.tracing.span import Span
from scaffolding.types.image import Image

_DEFAULTS = {name: field.default for name, field in Span.__dataclass_fields__.items() if name != "path"}


def page_of(
    question: str, images: Sequence[Image], seed: int | None, spans: Sequence[Span], usage: Mapping[str, float]
) -> str:
    """The run's text is in the page only as JSON, which the script puts into text nodes."""
    tree = SearchTree(spans)
    run = {
        "question": question,
        "images": [image.url for image in images],
        "seed": None if seed is None else str(seed),  # it has more digits than JavaScript's numbers
        "usage": usage,
        "spans": [_entry(span, tree) for span in spans],
    }
    markup, style, script = (
        files(__package__).joinpath(f"page.{end}").read_text("utf-8") for end in ("html", "css", "js")
    )
    return Template(markup).substitute(
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        run=json.dumps(run, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),  # so no tag can end it
    )


def _entry(span: Span, tree: SearchTree) -> dict[str, Any]:
    entry = {name: value for name, default in _DEFAULTS.items() if (value := getattr(span, name)) != default}
    if span.score is not None and not math.isfinite(span.score):
        entry["score"] = json.dumps(span.score)  # as a string, which JavaScript's Number() reads
    entry["state"] = tree.state(span)
    if span.id in tree.parents:
        entry["under"] = tree.parents[span.id]
    if span.id in tree.winning:
        entry["winning"] = True
    return entry


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
