"""A model on Triton Inference Server."""
