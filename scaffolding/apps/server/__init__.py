"""The OpenAI-compatible HTTP server.

A request goes through `app.py` (routes), `protocol/` (parsing), `jobs.py` (limits), `admission.py` and `runner.py`, and
its output returns through `choices.py`, `protocol/responses.py` and `streaming.py`.
"""
