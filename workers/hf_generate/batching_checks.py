"""Finds out at start-up which batching features are correct for a model.

Some transformers models give wrong logits with padding or a reordered cache, and raise no error. Each feature gets a
short trial, whose logits are compared with those of the same rows run alone.
"""

import io
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from scaffolding.errors import ConfigError
from scaffolding.types.image import Image
from scaffolding.types.prompt import Prompt
from scaffolding.workers.common import hub
from scaffolding.workers.hf_generate.batch import BatchRow, EncodedPrompt, GenerateRunner
from scaffolding.workers.hf_generate.vision import VisionProcessor

log = logging.getLogger("scaffolding")

_TEXT = "The sea was calm, and the boat came home long before the storm did. Then it rained for nine days and nights."
_STEPS = 3
# Tolerances for `_relative_error`. Rounding alone gives about 1e-6 in float32, and 1e-2 in bfloat16.
_FLOAT32_TOLERANCE, _LOW_PRECISION_TOLERANCE = 1e-4, 0.08

# Recurrent model types that our tests show, in float32, to keep padding out of their state. Others are not padded in
# low precision, where a small leak would pass the looser tolerance.
MASKS_PADDING_IN_STATE = frozenset(
    {"bamba", "falcon_h1", "falcon_mamba", "jamba", "lfm2", "mamba", "mamba2", "qwen3_5_text", "qwen3_next"}
)
# Model types whose batching with images our tests cover. They skip the image trials, which run the vision tower.
TESTED_WITH_IMAGES = frozenset({"gemma3", "idefics3", "llava", "qwen2_vl"})


@dataclass(frozen=True)
class BatchingSupport:
    batching: bool  # Rows of equal length can run together.
    padding: bool  # Rows of different lengths can run together.
    cache_sharing: bool  # The cache's rows can be duplicated and dropped between steps.
    continuation: bool  # Prefilling generated tokens gives the same state as decoding them did.

    def __and__(self, other: "BatchingSupport") -> "BatchingSupport":
        return BatchingSupport(**{name: holds and getattr(other, name) for name, holds in vars(self).items()})


def check_batching(
    runner: GenerateRunner, hf_tokenizer: Any, vision: VisionProcessor | None, name: str, *, quantized: bool
) -> BatchingSupport:
    model = runner.model
    exact = model.dtype == torch.float32 and not quantized
    words = tuple((hf_tokenizer.encode(_TEXT, add_special_tokens=False) * 24)[:24])
    trial = _Trial(runner, words, _FLOAT32_TOLERANCE if exact else _LOW_PRECISION_TOLERANCE)
    try:
        with hub.quiet():
            support = trial.support(EncodedPrompt(words[:5]), EncodedPrompt(words[5:10]), EncodedPrompt(words))
            if vision and model.config.model_type not in TESTED_WITH_IMAGES:
                support &= trial.support(*_image_prompts(runner, vision))
    except Exception as error:
        raise ConfigError(f"transformers cannot generate with {name}: {hub.first_line(error)}") from error
    support &= BatchingSupport(True, _padding_is_safe(model, exact), not runner.decoder_start, True)
    log.debug("%s: %s", name, support)
    return support


def _padding_is_safe(model: Any, exact: bool) -> bool:
    """False for models whose padding errors a short trial cannot detect."""
    config = model.config.get_text_config()
    rotary = str(getattr(config, "rope_parameters", ""))
    if "longrope" in rotary or "dynamic" in rotary:  # The longest row would set the RoPE frequencies for all rows.
        return False
    # This attention scale depends on the padded position, and starts only after thousands of tokens.
    if getattr(config, "attn_temperature_tuning", False):
        return False
    layers = getattr(config, "layer_types", None) or ()
    recurrent = getattr(model, "_is_stateful", False) or set(layers) - {"full_attention", "sliding_attention"}
    return exact or not recurrent or config.model_type in MASKS_PADDING_IN_STATE


class _Trial:
    """Feeds the model fixed tokens (teacher forcing), and compares batched logits with unbatched ones."""

    def __init__(self, runner: GenerateRunner, words: tuple[int, ...], tolerance: float) -> None:
        self._runner = runner
        self._words = words
        self._tolerance = tolerance

    def support(self, short: EncodedPrompt, same_length: EncodedPrompt, long: EncodedPrompt) -> BatchingSupport:
        prompts = short, same_length, long, short
        rows = [(BatchRow(prompt), self._words[at : at + _STEPS]) for at, prompt in enumerate(prompts)]
        first, second, longer, duplicate = cases = [(row, fed, self._logits([(row, fed)])[0]) for row, fed in rows]
        if not all(logits.amax(1).isfinite().all() for *_, logits in cases):
            raise ValueError("its logits are not finite: try dtype='float32'.")
        row, fed, logits = first
        continuation = self._matches([(row._replace(turn=fed[:1]), fed[1:], logits[1:])])
        batching = self._matches([first, second])
        # Padding uses up context, so a padded row may be prefilled again in a later batch. That needs continuation.
        padding = batching and continuation and self._matches([first, longer])
        finishes_early = row, fed[:2], logits[:2]
        cache_sharing = batching and self._matches(
            [finishes_early, longer if padding else second, duplicate], share=True
        )
        return BatchingSupport(batching, padding, cache_sharing, continuation)

    def _matches(self, cases: Sequence[tuple[BatchRow, tuple[int, ...], Tensor]], *, share: bool = False) -> bool:
        try:
            together = self._logits([(row, fed) for row, fed, _ in cases], share=share)
        except Exception:  # A model without this feature can raise any error.
            log.debug("A trial of batching failed", exc_info=True)
            return False
        pairs, dtype = zip(together, cases, strict=True), self._runner.model.dtype
        return all(_relative_error(got, alone, dtype) <= self._tolerance for got, (*_, alone) in pairs)

    def _logits(self, cases: Sequence[tuple[BatchRow, tuple[int, ...]]], *, share: bool = False) -> list[Tensor]:
        """Run each row with the tokens that it is fed, and return the logits [tokens, vocab] before those tokens."""
        seen: list[list[Tensor]] = [[] for _ in cases]

        def choose(running: list[int], logits: Tensor) -> list[int | None]:
            for at, row in zip(running, logits, strict=True):
                seen[at].append(row)
            return [cases[at][1][len(seen[at]) - 1] if len(seen[at]) < len(cases[at][1]) else None for at in running]

        self._runner.run([row for row, _ in cases], _STEPS, choose, share=share)
        return [torch.stack(each) for each in seen]


def _relative_error(got: Tensor, expected: Tensor, dtype: torch.dtype) -> float:
    """The standard deviation of the error over that of the logits, at the worst step."""
    usable = (expected.abs() < 1e4).all(0)  # Some models mask tokens with huge negative logits.
    got, expected = got[:, usable], expected[:, usable]
    # The dtype's own rounding is subtracted. It is large for GPT-2, whose logits are near -100.
    rounding = torch.finfo(dtype).eps / 2 * expected.abs().mean(1)
    return float((((got - expected).std(1) - rounding) / expected.std(1).clamp(min=1e-9)).max())


def _image_prompts(
    runner: GenerateRunner, vision: VisionProcessor
) -> tuple[EncodedPrompt, EncodedPrompt, EncodedPrompt]:
    def encode(text: str, colour: str, width: int) -> EncodedPrompt:
        import PIL.Image

        PIL.Image.new("RGB", (width, 64), colour).save(file := io.BytesIO(), "PNG")
        return vision.encode(Prompt(text, images=[Image(file.getvalue())]))

    short, long = encode("Why?", "red", 64), encode(_TEXT, "green", 192)
    if runner.batch_key(BatchRow(long), pad=True) != runner.batch_key(BatchRow(short), pad=True):
        long = encode(_TEXT, "green", 64)
    return short, encode("Why?", "blue", 64), long
