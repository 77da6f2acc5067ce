"""The transformers backend: runs transformers' own code for a model, with the engine's attention and KV cache."""
