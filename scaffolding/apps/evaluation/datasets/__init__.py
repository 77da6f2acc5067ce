"""Question files, as people really save them."""

from scaffolding.apps.evaluation.datasets.reader import Question, read_questions

__all__ = ["Question", "read_questions"]
