"""Reads question files: JSONL, JSON, CSV, TSV and Parquet, as people and spreadsheets save them."""

from scaffolding.apps.evaluation.datasets.reader import Question, read_questions

__all__ = ["Question", "read_questions"]
