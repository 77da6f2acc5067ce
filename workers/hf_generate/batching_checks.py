"""Which ways of batching give a model's own logits. Each is tried at start, against rows that ran alone."""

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
from scaffolding.workers.hf_generate.batch import Encoded, Network, Row
from scaffolding.workers.hf_generate.vision import Vision

log = logging.getLogger("scaffolding")

_TEXT = "The sea was calm, and the boat came home long before the storm did. Then it rained for nine days and nights."
_STEPS = 3
# Of the logits' error to their spread. Rounding alone gives about 1e-6 in float32, and 1e-2 in bfloat16.
_EXACT, _ROUNDED = 1e-4, 0.08

# The tests hold these to the exact bound. A small leak from padding into a recurrent state would pass the other.
MASKS_ITS_STATE = frozenset(
    {"bamba", "falcon_h1", "falcon_mamba", "jamba", "lfm2", "mamba", "mamba2", "qwen3_5_text", "qwen3_next"}
)
# The tests try these with images, which spares each start some passes of the vision tower.
TRIED_WITH_IMAGES = frozenset({"gemma3", "idefics3", "llava", "qwen2_vl"})


@dataclass(frozen=True)
class Traits:
    batches: bool  # rows of one length can run together
    pads: bool  # and rows of several lengths
    shares: bool  # its cache can be copied and thinned out between steps
    continues: bool  # reading its own tokens back gives the state in which it wrote them

    def __and__(self, other: "Traits") -> "Traits":
        return Traits(**{name: holds and getattr(other, name) for name, holds in vars(self).items()})


def try_out(network: Network, tokenizer: Any, vision: Vision | None, name: str, *, quantized: bool) -> Traits:
    model = network.model
    exact = model.dtype == torch.float32 and not quantized
    words = tuple((tokenizer.encode(_TEXT, add_special_tokens=False) * 24)[:24])
    trial = _Trial(network, words, _EXACT if exact else _ROUNDED)
    try:
        with hub.quiet():
            traits = trial.traits(Encoded(words[:5]), Encoded(words[5:10]), Encoded(words))
            if vision and model.config.model_type not in TRIED_WITH_IMAGES:
                traits &= trial.traits(*_image_prompts(network, vision))
    except Exception as error:
        raise ConfigError(f"transformers cannot generate with {name}: {hub.first_line(error)}") from error
    traits &= Traits(True, _may_pad(model, exact), not network.decoder_start, True)
    log.debug("%s: %s", name, traits)
    return traits


def _may_pad(model: Any, exact: bool) -> bool:
    """False for faults that a short trial cannot show."""
    config = model.config.get_text_config()
    rotary = str(getattr(config, "rope_parameters", ""))
    if "longrope" in rotary or "dynamic" in rotary:  # the longest row would set the frequencies of all
        return False
    if getattr(config, "attn_temperature_tuning", False):  # it goes by the column, and begins thousands of tokens in
        return False
    layers = getattr(config, "layer_types", None) or ()
    recurrent = getattr(model, "_is_stateful", False) or set(layers) - {"full_attention", "sliding_attention"}
    return exact or not recurrent or config.model_type in MASKS_ITS_STATE


class _Trial:
    def __init__(self, network: Network, words: tuple[int, ...], tolerance: float) -> None:
        self._network = network
        self._words = words
        self._tolerance = tolerance

    def traits(self, short: Encoded, same_length: Encoded, long: Encoded) -> Traits:
        prompts = short, same_length, long, short
        rows = [(Row(prompt), self._words[at : at + _STEPS]) for at, prompt in enumerate(prompts)]
        first, second, longer, twin = cases = [(row, fed, self._logits([(row, fed)])[0]) for row, fed in rows]
        if not all(logits.amax(1).isfinite().all() for *_, logits in cases):
            raise ValueError("its logits are not finite: try dtype='float32'.")
        row, fed, logits = first
        continues = self._agree([(row._replace(turn=fed[:1]), fed[1:], logits[1:])])
        batches = self._agree([first, second])
        pads = batches and continues and self._agree([first, longer])  # padded rows may have to be read again
        brief = row, fed[:2], logits[:2]  # it leaves early
        shares = batches and self._agree([brief, longer if pads else second, twin], share=True)
        return Traits(batches, pads, shares, continues)

    def _agree(self, cases: Sequence[tuple[Row, tuple[int, ...], Tensor]], *, share: bool = False) -> bool:
        try:
            together = self._logits([(row, fed) for row, fed, _ in cases], share=share)
        except Exception:  # a model that cannot do this fails in any way
            log.debug("A trial of batching failed", exc_info=True)
            return False
        pairs, dtype = zip(together, cases, strict=True), self._network.model.dtype
        return all(_error(got, alone, dtype) <= self._tolerance for got, (*_, alone) in pairs)

    def _logits(self, cases: Sequence[tuple[Row, tuple[int, ...]]], *, share: bool = False) -> list[Tensor]:
        """For each row [tokens, V]: the logits before each of the tokens that it is fed."""
        seen: list[list[Tensor]] = [[] for _ in cases]

        def choose(running: list[int], logits: Tensor) -> list[int | None]:
            for at, row in zip(running, logits, strict=True):
                seen[at].append(row)
            return [cases[at][1][len(seen[at]) - 1] if len(seen[at]) < len(cases[at][1]) else None for at in running]

        self._network.run([row for row, _ in cases], _STEPS, choose, share=share)
        return [torch.stack(each) for each in seen]


def _error(got: Tensor, expected: Tensor, dtype: torch.dtype) -> float:
    """The largest of any step, as a share of the spread of its logits."""
    usable = (expected.abs() < 1e4).all(0)  # some models rule tokens out
    got, expected = got[:, usable], expected[:, usable]
    last_digit = torch.finfo(dtype).eps / 2 * expected.abs().mean(1)  # GPT-2's logits lie near -100, where it is coarse
    return float((((got - expected).std(1) - last_digit) / expected.std(1).clamp(min=1e-9)).max())


def _image_prompts(network: Network, vision: Vision) -> tuple[Encoded, Encoded, Encoded]:
    def about(text: str, colour: str, width: int) -> Encoded:
        import PIL.Image

        PIL.Image.new("RGB", (width, 64), colour).save(file := io.BytesIO(), "PNG")
        return vision.encode(Prompt(text, images=[Image(file.getvalue())]))

    short, long = about("Why?", "red", 64), about(_TEXT, "green", 192)
    if network.kind(Row(long), pad=True) != network.kind(Row(short), pad=True):
        long = about(_TEXT, "green", 64)
    return short, about("Why?", "blue", 64), long
