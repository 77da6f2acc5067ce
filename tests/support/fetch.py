"""Download the models that many test files share. Else the first to load one would find a progress bar on stderr."""

from scaffolding.workers.common.hub import fetch

from tests.support import SMOL, SST2

if __name__ == "__main__":
    for model in (SMOL, SST2):
        fetch(model, weights=True)
