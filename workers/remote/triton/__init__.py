"""A generator behind Triton Inference Server."""
