"""The child process that `symbolic.py` starts. The parent never imports it, since SymPy is slow to load.

It runs as a top-level package and imports nothing else of ours, which keeps its start short. So its imports are
relative.
"""
