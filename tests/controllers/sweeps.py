"""Seeded sweeps, of which `make test` runs the first few."""

import pytest


def seeds(count, quick=5):
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= quick)) for seed in range(count)]
