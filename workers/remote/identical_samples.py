"""The check for identical samples, which the remote workers share with the other backends."""

from scaffolding.workers.common.identical_samples import notices_identical_samples

__all__ = ["notices_identical_samples"]
