"""Helpers that more than one family of methods uses. A helper of a single family lives in that family's folder."""
