"""The reference runner, in plain torch.

It is the fallback on any device, and what the CPU kernels are checked against.
"""
