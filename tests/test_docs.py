"""The manual's examples run, and its links lead somewhere."""

import re
import subprocess
import sys

import pytest

from support import ROOT, SMOL

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
# As in a notebook, a block may await at its top level, and sees the names of the blocks before it.
NOTEBOOK = """
import ast, asyncio, inspect, sys, types
names = {"__name__": "__main__"}
for block in sys.argv[1:]:
    outcome = types.FunctionType(compile(block, "<page>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)()
    if inspect.iscoroutine(outcome):
        asyncio.run(outcome)
"""


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    blocks = [block.replace("HuggingFaceTB/SmolLM2-360M-Instruct", SMOL) for block in BLOCK.findall(page.read_text())]
    done = subprocess.run([sys.executable, "-c", NOTEBOOK, *blocks], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)[^)]*\)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []
