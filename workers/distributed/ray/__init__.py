"""Replicas of a worker as actors on a Ray cluster."""
