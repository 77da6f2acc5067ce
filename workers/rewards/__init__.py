"""Reward workers: sequence classifiers and process reward models (PRMs) in this process, and an LLM as a judge."""
