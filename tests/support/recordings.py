"""Recordings for tests: small ones written on the spot, and the third-party ones kept outside the repository."""

import gzip
import json

import pytest

from tests.support import ROOT

SHARED = ROOT.parent / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the recorded data is not at ../shared/data")


def shared(name):
    """A third-party recording's path and rows."""
    path = SHARED / "samples" / f"{name}.jsonl.gz"
    with gzip.open(path) as lines:
        return path, [json.loads(line) for line in lines]


def row(*samples, question="Q?", **fields):
    return {"question": question, "samples": [{"text": s} if isinstance(s, str) else s for s in samples], **fields}


def written(folder, *rows, name="samples.jsonl"):
    path = folder / name
    path.write_text("".join(json.dumps(each) + "\n" for each in rows))
    return path
