"""Decoders that have no code of ours: transformers runs them, and only their attention comes to the engine."""
