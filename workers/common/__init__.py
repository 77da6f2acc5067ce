"""Code that the backends share: checkpoint download and loading, tokenizers, chat templates and devices.

Nothing here imports a backend.
"""
