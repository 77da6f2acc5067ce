"""Tool calls of local models: how a chat template shows them, and how they are read from what a model writes."""
