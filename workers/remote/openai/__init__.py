"""Generators and reward models behind OpenAI-compatible servers."""
