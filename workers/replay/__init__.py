"""Recorded samples and scores, served in place of a model."""
