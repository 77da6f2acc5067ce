"""Model runners, which execute a `ForwardBatch` on a device. `base.py` is the interface, and each folder a backend."""
