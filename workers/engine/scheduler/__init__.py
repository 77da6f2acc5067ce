"""Continuous batching and the radix cache. This is bookkeeping in Python and NumPy, with no tensors."""
