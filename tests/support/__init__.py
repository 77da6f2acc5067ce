"""What several test files share."""

import asyncio
import importlib.util
import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def missing(reason):
    """Users may lack a program or an extra. CI must not, or its tests would pass without running."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def need_program(name):
    return shutil.which(name) or missing(f"{name} is not on PATH")


def need_module(name):
    if importlib.util.find_spec(name) is None:
        missing(f"{name} is not installed")


async def until(condition):
    """Wait for a state rather than for a time. The limit only turns a hang into a failure."""
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.001)
