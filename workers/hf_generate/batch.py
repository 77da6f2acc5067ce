"""One batch through transformers' `generate`, which runs the model while the caller chooses the tokens."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

# From the numbers of the rows still running and their logits [rows, V]: the next token of each, or None if it is done.
Choose: TypeAlias = Callable[[list[int], Tensor], list[int | None]]

_CACHE_NAMES = "cache", "past_key_values", "cache_params"  # by model and by version of transformers
_SHED_AT = 0.75  # of the rows still running; dropping the others copies the cache


@dataclass(frozen=True, eq=False)
class Encoded:
    """A prompt as the model takes it. Tasks with the same prompt hold the same object."""

    ids: tuple[int, ...]
    marks: dict[str, Tensor] = field(default_factory=dict)  # [len(ids), ...] each, such as which tokens are an image's
    pixels: dict[str, Tensor] = field(default_factory=dict)  # the rest; a batch joins them along the first axis


class Row(NamedTuple):
    prompt: Encoded
    turn: tuple[int, ...] = ()

    @property
    def length(self) -> int:
        return len(self.prompt.ids) + len(self.turn)


class Network:
    def __init__(self, model: Any, filler: int, decoder_start: tuple[int, ...]) -> None:
        """`filler` is a token to pad with. `decoder_start` is empty unless the model is an encoder-decoder."""
        self.model = model
        self.decoder_start = decoder_start
        self._filler = filler
        # RecurrentGemma keeps a state in its layers, and a prompt of one token would start from the last batch's.
        self._stateful = [module for module in model.modules() if hasattr(module, "conv1d_state")]
        self._cache_name = next((n for n in _CACHE_NAMES if n in inspect.signature(model.forward).parameters), "cache")

    def kind(self, row: Row, *, pad: bool) -> Hashable:
        """Rows of one kind fit in one batch."""
        shapes = tuple((name, each.shape[1:]) for name, each in (row.prompt.marks | row.prompt.pixels).items())
        return shapes, None if pad else row.length, len(row.turn) if self.decoder_start else None

    @torch.no_grad()
    def run(self, rows: Sequence[Row], steps: int, choose: Choose, *, share: bool) -> None:
        """Until every row is done, or for `steps` tokens.

        With `share`, equal rows are read once and finished rows leave. For either, `generate` is stopped, and called
        again on the rearranged cache.
        """
        from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

        for module in self._stateful:
            module.conv1d_state = None
        distinct = list(dict.fromkeys(rows)) if share else rows
        seats = {number: distinct.index(row) if share else number for number, row in enumerate(rows)}
        steering, inputs = _Steering(seats, choose, self._filler, share), self._collate(distinct)
        start = self.decoder_start[0] if self.decoder_start else None
        config = GenerationConfig(decoder_start_token_id=start, return_dict_in_generate=True)
        while True:
            config.max_new_tokens = steps - steering.steps
            output = self.model.generate(
                **inputs,
                generation_config=config,
                logits_processor=LogitsProcessorList([steering.force]),
                stopping_criteria=StoppingCriteriaList([steering.halt]),
            )
            if not steering.seats or steering.steps == steps:
                return
            inputs = self._rearranged(output, inputs["attention_mask"], *steering.reseat())

    def _collate(self, rows: Sequence[Row]) -> dict[str, Any]:
        left = not self.decoder_start  # a decoder writes on from its last column
        ids = [torch.tensor(prompt.ids + turn if left else prompt.ids) for prompt, turn in rows]
        inputs = {
            "input_ids": _padded(ids, self._filler, left),
            "attention_mask": _padded([torch.ones_like(each) for each in ids], 0, left),
        }
        for name in rows[0].prompt.marks:  # the model's turn is marked like the text that ends the prompt
            marks = [row.prompt.marks[name] for row in rows]
            places = [torch.arange(len(each)) for each in ids]
            whole = [mark[at.clamp(max=len(mark) - 1)] for mark, at in zip(marks, places, strict=True)]
            inputs[name] = _padded(whole, 0, left)
        for name in rows[0].prompt.pixels:
            inputs[name] = torch.cat([row.prompt.pixels[name] for row in rows])
        if self.decoder_start:
            inputs["decoder_input_ids"] = torch.tensor([self.decoder_start + row.turn for row in rows])
        return {
            name: each.to(self.model.device, self.model.dtype if each.is_floating_point() else None)
            for name, each in inputs.items()
        }

    def _rearranged(self, output: Any, mask: Tensor, seats: list[int], tokens: list[int]) -> dict[str, Any]:
        kept = torch.tensor(seats, device=mask.device)
        ids = output.sequences[kept]
        ids[:, -1] = torch.tensor(tokens)  # rows that shared a seat part here
        cache = next(output[name] for name in _CACHE_NAMES if name in output)
        cache.reorder_cache(kept)
        body = self.model.base_model
        if isinstance(deltas := getattr(body, "rope_deltas", None), Tensor):  # Qwen-VL keeps this outside its cache
            body.rope_deltas = deltas[kept]
        mask = torch.nn.functional.pad(mask[kept], (0, ids.shape[1] - mask.shape[1]), value=1)
        return {"input_ids": ids, "attention_mask": mask, self._cache_name: cache}


class _Steering:
    """The two callbacks of a greedy `generate`: one leaves it a single token to take, and the other stops it."""

    def __init__(self, seats: dict[int, int], choose: Choose, filler: int, share: bool) -> None:
        self.seats = seats  # for each running row, its place in the tensors
        self.steps = 0
        self._tokens: dict[int, int] = {}
        self._choose, self._filler, self._share = choose, filler, share

    def force(self, ids: Tensor, logits: Tensor) -> Tensor:
        running = list(self.seats)
        chosen = self._choose(running, logits[list(self.seats.values())])
        self._tokens = {row: token for row, token in zip(running, chosen, strict=True) if token is not None}
        self.seats = {row: self.seats[row] for row in self._tokens}
        self.steps += 1
        seated = {self.seats[row]: token for row, token in self._tokens.items()}
        tokens = torch.tensor([seated.get(seat, self._filler) for seat in range(len(ids))], device=logits.device)
        return torch.zeros_like(logits).scatter_(1, tokens[:, None], 1)

    def halt(self, ids: Tensor, scores: object, **_: object) -> Tensor:
        running, taken = len(self.seats), len(set(self.seats.values()))
        reseat = self._share and (taken < running or running <= _SHED_AT * len(ids))
        return torch.full((len(ids),), reseat or not running, device=ids.device)

    def reseat(self) -> tuple[list[int], list[int]]:
        """Give each running row a place of its own. Returns the old places, and the newest tokens."""
        old, self.seats = self.seats, {row: seat for seat, row in enumerate(self.seats)}
        return list(old.values()), list(self._tokens.values())


def _padded(rows: list[Tensor], value: int, left: bool) -> Tensor:
    side = "left" if left else "right"
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value, padding_side=side)
