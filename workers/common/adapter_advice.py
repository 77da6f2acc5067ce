"""The error for a LoRA adapter that is given as a model. Its advice depends on whether that worker takes adapters."""

from collections.abc import Iterator
from contextlib import contextmanager

from scaffolding.errors import ConfigError


class AdapterAsModel(ConfigError):
    """Its message advises `--adapter`, which only a generator on the engine takes."""


@contextmanager
def takes_no_adapter(who: str, model: str) -> Iterator[None]:
    """Wrap the loading of `model` in this, where `who` would refuse that advice."""
    try:
        yield
    except AdapterAsModel:
        raise ConfigError(
            f"{model!r} is a LoRA adapter, and {who} takes none: merge it into its base model with PEFT's "
            "merge_and_unload, save that with its tokenizer, and give the new folder."
        ) from None
