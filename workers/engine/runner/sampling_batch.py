"""`SamplingBatch`: a batch's sampling parameters as tensors, like vLLM's `SamplingMetadata`."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scaffolding.workers.engine.scheduler.batch import DecodeBatch
from scaffolding.workers.engine.scheduler.sequence import SamplingParams

Upload: TypeAlias = Callable[[NDArray[Any]], Tensor]

NOT_FINITE = -1  # a sampler returns this in place of a token when the logits hold NaN or infinity
GREEDY_BELOW = 1e-5  # a lower temperature counts as greedy, since dividing by it could overflow


class SamplingBatch:
    """Built once for each `DecodeBatch`, and reused until the batch changes. Tensors are uploaded on first use."""

    def __init__(self, batch: DecodeBatch, vocab: int, upload: Upload) -> None:
        self.batch, self._upload = batch, upload
        distinct: dict[SamplingParams, int] = {}  # a batch has few distinct ones, so each is examined once
        which = np.array([distinct.setdefault(sequence.params, len(distinct)) for sequence in batch.sequences])
        samplings = list(distinct)
        temperature_top_p_min_p = np.array([(s.temperature, s.top_p, s.min_p) for s in samplings], np.float32)[which]
        temperature_top_p_min_p[temperature_top_p_min_p[:, 0] < GREEDY_BELOW, 0] = 0
        self.host_temperature_top_p_min_p = temperature_top_p_min_p  # [B, 3]; a temperature of 0 means greedy
        self.confidence = any(s.confidence for s in samplings)
        self.logprobs = self.confidence or any(s.logprobs for s in samplings)
        self.tempered_logprobs = any(s.tempered_logprobs for s in samplings)
        self.top_logprobs = min(vocab, max(s.top_logprobs for s in samplings))

        self.matchers = []  # each with its sequence's tokens
        if any(s.has_grammar for s in samplings):
            self.matchers = [(each.matcher, each.tokens) for each in batch.sequences if each.matcher]
            self.grammar_rows = upload(np.flatnonzero([sequence.params.has_grammar for sequence in batch.sequences]))

        ks = [s.top_k if s.top_k < vocab else 0 for s in samplings]
        # For each k in use, the rows that use it, or None if all do.
        self._top_k = {
            k: None if set(ks) == {k} else upload(np.flatnonzero(np.array(ks)[which] == k)) for k in set(ks) - {0}
        }

        penalties = [(s.repetition_penalty, s.presence_penalty, s.frequency_penalty) for s in samplings]
        # [B, 3] repetition, presence and frequency, with [B] where each turn starts. None if no sequence has any.
        self.penalties: tuple[Tensor, Tensor] | None = None
        if set(penalties) != {(1, 0, 0)}:
            turn_starts = np.array([sequence.turn_start for sequence in batch.sequences], np.int32)
            self.penalties = upload(np.array(penalties, np.float32)[which]), upload(turn_starts)

        # A plain batch needs only temperature, top-p and min-p, and returns only tokens. A GPU samples it in a CUDA
        # graph.
        self.plain = not (self.logprobs or self.matchers or self._top_k or self.penalties)

    @cached_property
    def temperature_top_p_min_p(self) -> Tensor:
        return self._upload(self.host_temperature_top_p_min_p)

    @cached_property
    def temperatures(self) -> Tensor:
        """[B, 1] float32 to divide logits by, so a greedy row's is tiny and not 0."""
        return self._upload(np.maximum(self.host_temperature_top_p_min_p[:, :1], np.float32(GREEDY_BELOW)))

    @cached_property
    def seeds(self) -> Tensor:
        return self._upload(self.batch.seeds)

    @cached_property
    def rows(self) -> Tensor:
        return self._upload(self.batch.rows)

    def top_k_thresholds(self, logits: Tensor, kth_highest: Callable[[Tensor, int], Tensor]) -> Tensor | None:
        """For each row, the lowest logit that top-k keeps, with any ties. None if no sequence uses top-k."""
        if not self._top_k:
            return None
        top_k_thresholds = torch.full(logits.shape[:1], -torch.inf, device=logits.device)
        for k, rows in self._top_k.items():
            which = slice(None) if rows is None else rows
            top_k_thresholds[which] = kth_highest(logits[which], k)
        return top_k_thresholds
