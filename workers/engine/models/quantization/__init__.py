"""Quantized checkpoints: which ones the engine reads, how it reads them, and how their weights lie in memory."""
