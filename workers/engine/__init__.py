"""The embedded PyTorch inference engine. Start reading at `engine.py`; docs/architecture.md has the map."""
