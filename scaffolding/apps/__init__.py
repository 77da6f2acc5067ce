"""The applications: the command line, the HTTP server, evaluation and benchmarks.

This is the only layer that imports the core, the controllers and the workers together.
"""
