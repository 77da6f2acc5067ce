"""A worker from one string, as the command line names it."""

from typing import Any

from scaffolding.errors import ConfigError
from scaffolding.worker import Worker


def connect(spec: str, **options: Any) -> Worker:
    """The worker for a Hugging Face id or a folder, not yet started. `options` go to its constructor.

    It reads the model's config: a sequence classifier gets a `ClassifierWorker`, and any other a `TorchWorker`.
    """
    if not isinstance(spec, str) or not spec.strip():
        raise ConfigError(f"A worker spec is a Hugging Face model id or a folder, got {spec!r}")
    from scaffolding.workers import hub

    scheme, colon, _ = spec.partition(":")
    if colon and scheme.isalpha() and len(scheme) > 1:  # one letter is a Windows drive
        raise ConfigError(f"No worker is known for '{scheme}:' specs: give a Hugging Face model id or a folder.")
    if hub.is_classifier(hub.read_json(hub.fetch(spec, options.get("revision")) / "config.json").get("architectures")):
        from scaffolding.workers.classifier_worker import ClassifierWorker

        return ClassifierWorker(spec, **options)
    from scaffolding.workers.torch_worker import TorchWorker

    return TorchWorker(spec, **options)
