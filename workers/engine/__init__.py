"""The embedded PyTorch engine. `loop.py` is the place to start reading; docs/architecture.md has the map."""
