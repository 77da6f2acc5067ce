"""Reward models that run in this process, and a language model as a judge."""
