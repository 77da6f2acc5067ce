"""Renders a trace as one self-contained HTML file, from `page.html`, `page.css`, `page.js` and the run's data."""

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


def render_page(
    question: str, images: Sequence[Image], seed: int | None, spans: Sequence[Span], usage: Mapping[str, float]
) -> str:
    """The run's text is embedded only as JSON, which the script puts into text nodes, so it cannot become markup."""
    tree = SearchTree(spans)
    run = {
        "question": question,
        "images": [image.url for image in images],
        "seed": None if seed is None else str(seed),  # A seed may be too long for a JavaScript number.
        "usage": usage,
        "spans": [_entry(span, tree) for span in spans],
    }
    markup, style, script = (
        files(__package__).joinpath(f"page.{end}").read_text("utf-8") for end in ("html", "css", "js")
    )
    return Template(markup).substitute(
        style=style,
        style_hash=_csp_hash(style),
        script=script,
        script_hash=_csp_hash(script),
        # Escaping "<" stops a "</script>" in the text from closing the element.
        run=json.dumps(run, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )


def _entry(span: Span, tree: SearchTree) -> dict[str, Any]:
    """A span's fields that differ from their defaults, plus its position and state in the search tree."""
    entry = {name: value for name, default in _DEFAULTS.items() if (value := getattr(span, name)) != default}
    if span.score is not None and not math.isfinite(span.score):
        entry["score"] = json.dumps(span.score)  # JSON has no NaN or infinity, so the score is sent as a string.
    entry["state"] = tree.state(span)
    if span.id in tree.parents:
        entry["under"] = tree.parents[span.id]
    if span.id in tree.winning:
        entry["winning"] = True
    return entry


def _csp_hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
