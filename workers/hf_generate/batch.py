"""Runs one static batch through transformers' `generate`.

`generate` runs the model and manages its cache, but the caller chooses each token, so every row can have its own
sampling parameters and seed.
"""

import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

# Takes the indices of the running rows and their logits [rows, vocab]. Returns each row's next token, or None if the
# row has finished.
TokenChooser: TypeAlias = Callable[[list[int], Tensor], list[int | None]]

_CACHE_NAMES = "cache", "past_key_values", "cache_params"  # The name varies by model and transformers version.
_COMPACT_AT = 0.75  # Finished rows are dropped once this fraction or less is running, since it copies the cache.


@dataclass(frozen=True, eq=False)
class EncodedPrompt:
    """A prompt's model inputs. It compares by identity, and tasks with equal prompts share one cached object."""

    ids: tuple[int, ...]
    # Inputs with one entry per token, [len(ids), ...], such as `token_type_ids`.
    token_inputs: dict[str, Tensor] = field(default_factory=dict)
    # The other inputs, such as `pixel_values`. A batch concatenates them along the first axis.
    image_inputs: dict[str, Tensor] = field(default_factory=dict)


class BatchRow(NamedTuple):
    """One sequence of a batch: a prompt, and the tokens of the model's turn so far."""

    prompt: EncodedPrompt
    turn: tuple[int, ...] = ()

    @property
    def length(self) -> int:
        return len(self.prompt.ids) + len(self.turn)


class GenerateRunner:
    """Collates rows into a batch, and drives `generate` on it."""

    def __init__(self, model: Any, pad_id: int, decoder_start: tuple[int, ...]) -> None:
        """`decoder_start` holds the decoder's first tokens for an encoder-decoder, and is empty for other models."""
        self.model = model
        self.decoder_start = decoder_start
        self._pad_id = pad_id
        # RecurrentGemma keeps convolution state in its layers. Unless that is reset, a one-token prompt starts from the
        # previous batch's state.
        self._stateful = [module for module in model.modules() if hasattr(module, "conv1d_state")]
        self._cache_name = next((n for n in _CACHE_NAMES if n in inspect.signature(model.forward).parameters), "cache")

    def batch_key(self, row: BatchRow, *, pad: bool) -> Hashable:
        """Rows can run in one batch if their keys are equal. Without `pad`, that requires equal lengths."""
        shapes = tuple(
            (name, each.shape[1:]) for name, each in (row.prompt.token_inputs | row.prompt.image_inputs).items()
        )
        return shapes, None if pad else row.length, len(row.turn) if self.decoder_start else None

    @torch.no_grad()
    def run(self, rows: Sequence[BatchRow], steps: int, choose: TokenChooser, *, share: bool) -> None:
        """HFBaseline until every row has finished, or for at most `steps` tokens.

        With `share`, equal rows are prefilled once and finished rows are dropped from the batch. `generate` can do
        neither, so it is stopped, its cache is reordered, and it is called again.
        """
        from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

        for module in self._stateful:
            module.conv1d_state = None
        distinct = list(dict.fromkeys(rows)) if share else rows
        slots = {number: distinct.index(row) if share else number for number, row in enumerate(rows)}
        callbacks, inputs = _GenerateCallbacks(slots, choose, self._pad_id, share), self._collate(distinct)
        start = self.decoder_start[0] if self.decoder_start else None
        config = GenerationConfig(decoder_start_token_id=start, return_dict_in_generate=True)
        while True:
            config.max_new_tokens = steps - callbacks.steps
            output = self.model.generate(
                **inputs,
                generation_config=config,
                logits_processor=LogitsProcessorList([callbacks.force_tokens]),
                stopping_criteria=StoppingCriteriaList([callbacks.should_stop]),
            )
            if not callbacks.slots or callbacks.steps == steps:
                return
            inputs = self._reorder_cache(output, inputs["attention_mask"], *callbacks.compact())

    def _collate(self, rows: Sequence[BatchRow]) -> dict[str, Any]:
        # A decoder-only model continues from the last column, so it is padded on the left.
        left = not self.decoder_start
        ids = [torch.tensor(prompt.ids + turn if left else prompt.ids) for prompt, turn in rows]
        inputs = {
            "input_ids": _padded(ids, self._pad_id, left),
            "attention_mask": _padded([torch.ones_like(each) for each in ids], 0, left),
        }
        for name in rows[0].prompt.token_inputs:  # The turn's tokens repeat the value of the prompt's last token.
            per_token = [row.prompt.token_inputs[name] for row in rows]
            places = [torch.arange(len(each)) for each in ids]
            whole = [values[at.clamp(max=len(values) - 1)] for values, at in zip(per_token, places, strict=True)]
            inputs[name] = _padded(whole, 0, left)
        for name in rows[0].prompt.image_inputs:
            inputs[name] = torch.cat([row.prompt.image_inputs[name] for row in rows])
        if self.decoder_start:
            inputs["decoder_input_ids"] = torch.tensor([self.decoder_start + row.turn for row in rows])
        return {
            name: each.to(self.model.device, self.model.dtype if each.is_floating_point() else None)
            for name, each in inputs.items()
        }

    def _reorder_cache(self, output: Any, mask: Tensor, slots: list[int], tokens: list[int]) -> dict[str, Any]:
        """Return the inputs that resume `generate` with the given old slots, in order. A slot may repeat."""
        kept = torch.tensor(slots, device=mask.device)
        ids = output.sequences[kept]
        ids[:, -1] = torch.tensor(tokens)  # Rows that shared a slot diverge at this token.
        cache = next(output[name] for name in _CACHE_NAMES if name in output)
        cache.reorder_cache(kept)
        body = self.model.base_model
        if isinstance(deltas := getattr(body, "rope_deltas", None), Tensor):  # Qwen-VL keeps these outside its cache.
            body.rope_deltas = deltas[kept]
        mask = torch.nn.functional.pad(mask[kept], (0, ids.shape[1] - mask.shape[1]), value=1)
        return {"input_ids": ids, "attention_mask": mask, self._cache_name: cache}


class _GenerateCallbacks:
    """A logits processor that makes greedy `generate` take the chosen tokens, and a criterion that stops it."""

    def __init__(self, slots: dict[int, int], choose: TokenChooser, pad_id: int, share: bool) -> None:
        self.slots = slots  # Maps each running row to its index in the batch tensors. Equal rows may share one.
        self.steps = 0
        self._tokens: dict[int, int] = {}
        self._choose, self._pad_id, self._share = choose, pad_id, share

    def force_tokens(self, ids: Tensor, logits: Tensor) -> Tensor:
        running = list(self.slots)
        chosen = self._choose(running, logits[list(self.slots.values())])
        self._tokens = {row: token for row, token in zip(running, chosen, strict=True) if token is not None}
        self.slots = {row: self.slots[row] for row in self._tokens}
        self.steps += 1
        by_slot = {self.slots[row]: token for row, token in self._tokens.items()}
        tokens = torch.tensor([by_slot.get(slot, self._pad_id) for slot in range(len(ids))], device=logits.device)
        return torch.zeros_like(logits).scatter_(1, tokens[:, None], 1)

    def should_stop(self, ids: Tensor, scores: object, **_: object) -> Tensor:
        """Stop when no row is running, when a shared slot must be forked, or when enough rows have finished."""
        running, taken = len(self.slots), len(set(self.slots.values()))
        reorder = self._share and (taken < running or running <= _COMPACT_AT * len(ids))
        return torch.full((len(ids),), reorder or not running, device=ids.device)

    def compact(self) -> tuple[list[int], list[int]]:
        """Give each running row its own slot, counting from 0. Return the rows' old slots and their newest tokens."""
        old, self.slots = self.slots, {row: slot for slot, row in enumerate(self.slots)}
        return list(old.values()), list(self._tokens.values())


def _padded(rows: list[Tensor], value: int, left: bool) -> Tensor:
    side = "left" if left else "right"
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value, padding_side=side)
