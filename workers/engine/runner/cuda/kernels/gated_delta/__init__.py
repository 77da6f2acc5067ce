"""Gated DeltaNet in Triton: `layer.py` launches the kernels of `prefill.py` and `decode.py`."""
