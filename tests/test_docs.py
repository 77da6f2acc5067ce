"""The manual's examples run, and its links lead somewhere."""

import ast
import re
import subprocess
import sys
from importlib import import_module

import pytest

from tests.support import ROOT, SMOL

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
SKETCH = re.compile(r"^```py\n(.*?)^```", re.MULTILINE | re.DOTALL)  # it needs a server or a library of its own
FENCED = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
# As in a notebook, a block may await at its top level, and sees the names of the blocks before it.
NOTEBOOK = """
import ast, asyncio, inspect, sys, types
names = {"__name__": "__main__"}
for block in sys.argv[1:]:
    outcome = types.FunctionType(compile(block, "<page>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)()
    if inspect.iscoroutine(outcome):
        asyncio.run(outcome)
"""


def pages_with(block):
    return [page for page in PAGES if block.search(page.read_text())]


@pytest.mark.parametrize("page", pages_with(BLOCK), ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    blocks = [block.replace("HuggingFaceTB/SmolLM2-360M-Instruct", SMOL) for block in BLOCK.findall(page.read_text())]
    done = subprocess.run([sys.executable, "-c", NOTEBOOK, *blocks], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", pages_with(SKETCH), ids=lambda page: page.name)
def test_sketches_parse_and_import_public_names(page):
    for node in ast.walk(ast.parse("".join(SKETCH.findall(page.read_text())))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("scaffolding"):
            assert {alias.name for alias in node.names} <= set(import_module(node.module).__all__)


def anchors(page):
    """As GitHub makes them from headings: lower case, without punctuation, and numbered where one repeats."""
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{slug}-{seen}" if (seen := slugs[:at].count(slug)) else slug for at, slug in enumerate(slugs)}


def broken_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)", FENCED.sub("", page.read_text())):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_lead_somewhere(page):
    assert list(broken_links(page)) == []


def test_a_broken_link_is_found(tmp_path):
    (tmp_path / "b.md").write_text("# `eval` and so on\n```sh\n# A comment\n```\n")
    good, bad = ["#top", "b.md", "b.md#eval-and-so-on"], ["#eval-and-so-on", "c.md", "b.md#top", "b.md#a-comment"]
    (tmp_path / "a.md").write_text("# Top\n" + " ".join(f"[it]({link})" for link in good + bad))
    assert list(broken_links(tmp_path / "a.md")) == bad
