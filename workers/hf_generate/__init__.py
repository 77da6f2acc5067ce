"""The fallback backend, which runs any generative checkpoint through transformers' `generate`.

It uses static batching, and reuses the engine's `Request` and reference sampler.
"""
