"""Families whose layers differ from Llama's. Each file translates a config, and loads the blocks that are its own."""
