"""Evaluation: runs several methods on a file of questions, and stores the results in a resumable folder."""
