"""`Drafter`: guesses each sequence's next tokens, and decides when that pays.

A draft is one more input of a step. It is accepted only if it equals the token that the sampler drew at its position,
and a draw depends only on the seed and the position. So a draft changes when a token is made, and never which.
"""

from collections import deque
from hashlib import blake2b
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from scaffolding.workers.common.text.token_array import Tokens, token_array
from scaffolding.workers.engine.scheduler.batch import Drafts, ForwardBatch
from scaffolding.workers.engine.scheduler.radix_cache import Ints
from scaffolding.workers.engine.scheduler.sequence import Sequence
from scaffolding.workers.engine.speculation.cost import StepCost
from scaffolding.workers.engine.speculation.ngram_index import CONTEXT, Longs, NgramIndex

Speculation: TypeAlias = Literal["auto", "off", "on"]

_MAX_DRAFTS = 7  # for one sequence in one step
_MIN_CHANCE = 0.1  # that a draft is accepted, with all those before it
_PROBE_STEPS = 8  # while `auto` does not draft, it works out this often what drafts would have gained
_INDEXED_AT_ONCE = 2048  # tokens, so that catching up on long texts never keeps a GPU waiting
_KEPT = 512  # texts that wait to be indexed, and families whose prompt has been
_LONGEST_TEXT = 32_768  # of a longer text that waits, only this many tokens at its end are kept


class Drafter:
    """Siblings are the sequences with the same prompt and cache namespace. No other text is drafted from."""

    def __init__(self, mode: Speculation, cost: StepCost) -> None:
        self.mode = mode  # benchmarks change it between jobs
        self._cost = cost
        self.reset()

    def reset(self) -> None:
        """Forget every text. Benchmarks call this between jobs."""
        self.drafting = False  # the next step wants drafts, so all tokens must be committed before it is scheduled
        self._index = NgramIndex()
        self._backlog: deque[tuple[int, Tokens]] = deque(maxlen=_KEPT)  # prompts and finished samples, by family
        self._families: deque[int] = deque(maxlen=_KEPT)
        self._last_prompt = self._last_digest = b""
        self._speedup = 1.0  # a moving average of what drafts are expected to gain, before the overhead
        self._steps = 0

    def draft(self, sequences: list[Sequence], room: int) -> Drafts | None:
        """Up to `room` drafts in all for sequences whose tokens are all committed, or None if none is worth its row."""
        tokens, chances = self._propose(sequences)
        # A sequence's chances never rise, so the best drafts always include those that they follow.
        ranked = np.argsort(-chances, axis=None, kind="stable")[: min(room, np.count_nonzero(chances))]
        if self.mode == "auto":
            size = len(sequences)
            gains = size + np.concatenate([[0], chances.take(ranked)]).cumsum()
            rates = gains / self._cost.of(np.arange(size, size + len(gains)))
            ranked = ranked[: rates.argmax()]
            self._speedup += (float(rates.max() / rates[0]) - self._speedup) * (0.1 if self.drafting else 0.5)
        if not len(ranked):
            return None
        sizes = np.bincount(ranked // _MAX_DRAFTS, minlength=len(sequences)) + 1
        fed = np.arange(_MAX_DRAFTS + 1) < sizes[:, None]
        return Drafts(sizes.tolist(), tokens[fed].astype(np.int32), fed.nonzero()[1].astype(np.int32))

    def launched(self, step: ForwardBatch, max_batch: int) -> None:
        """Index the committed tokens, and set `drafting`. A GPU runs `step` meanwhile."""
        sequences = step.decode_batch.sequences
        if step.drafts:
            sequences = list(dict.fromkeys(sequences))
        if self.mode == "off" or not sequences or (self.mode == "auto" and len(sequences) > self._cost.ridge):
            self.drafting = False  # A batch this large is bound by arithmetic, so it does not pay for the index either.
            return
        self._cost.launched(len(step.tokens), drafting=self.drafting, prefills=bool(step.chunks))
        self._steps += 1
        if self.drafting or self.mode == "on":
            self._catch_up(sequences)
        elif self._steps % _PROBE_STEPS == 0:
            self._catch_up(sequences)
            self.draft(sequences, max_batch - len(sequences))
        self.drafting = self.mode == "on" or self._speedup > self._cost.overhead

    def finished(self, sequence: Sequence) -> None:
        """Keep the rest of a sequence's text for its siblings."""
        if self.mode != "off" and sequence.started:
            self._backlog.append((self._family(sequence), _take_new(sequence, len(sequence.tokens))[-_LONGEST_TEXT:]))

    def _propose(self, sequences: list[Sequence]) -> tuple[Longs, NDArray[np.float64]]:
        """Each sequence's last token and its drafts [B, 1 + K], and the drafts' chances [B, K], 0 where it has none."""
        families = np.array([self._family(sequence) for sequence in sequences], np.int64)
        tails = b"".join([_with_context(each.tokens, len(each.tokens), len(each.tokens)) for each in sequences])
        tokens = np.zeros((len(sequences), CONTEXT + _MAX_DRAFTS), np.int64)
        tokens[:, :CONTEXT] = np.frombuffer(tails, np.int32).reshape(-1, CONTEXT)
        chances, chance = np.zeros((len(sequences), _MAX_DRAFTS)), np.ones(len(sequences))
        for depth in range(_MAX_DRAFTS):
            tokens[:, CONTEXT + depth], next_chance = self._index.predict(families, tokens[:, depth : CONTEXT + depth])
            chances[:, depth] = chance = chance * next_chance
            if chance.max() < _MIN_CHANCE:
                break
        chances *= (chances >= _MIN_CHANCE) & (np.arange(_MAX_DRAFTS) < _most_drafts(sequences)[:, None])
        return tokens[:, CONTEXT - 1 :], chances

    def _catch_up(self, sequences: list[Sequence]) -> None:
        """Index new tokens of the running sequences, and then the backlog, from its newest."""
        share = max(1, _INDEXED_AT_ONCE // len(sequences))
        texts = [(self._family(sequence), _take_new(sequence, share)) for sequence in sequences]
        left = _INDEXED_AT_ONCE
        while self._backlog and left > 0:
            family, text = self._backlog.pop()
            if len(text) > CONTEXT + left:
                self._backlog.append((family, text[:-left]))
            texts.append((family, text[-CONTEXT - left :]))
            left -= len(text)
        families, parts = zip(*texts, strict=True)
        tokens = np.frombuffer(b"".join(parts), np.int32).astype(np.int64)
        owners = np.arange(len(parts)).repeat([len(part) - CONTEXT for part in parts])
        at = np.arange(len(owners)) + CONTEXT * (owners + 1)  # where the new tokens are, after each text's context
        is_text = tokens[at] >= 0  # an image's tokens cannot be inputs of a decode
        owners, at = owners[is_text], at[is_text]
        self._index.add(np.array(families, np.int64)[owners], tokens[at[:, None] + np.arange(-CONTEXT, 0)], tokens[at])

    def _family(self, sequence: Sequence) -> int:
        """The number that a sequence shares with its siblings. Only the first of them has its input indexed."""
        if sequence.family is None:
            # Siblings come in a row, and comparing a long prompt is far quicker than hashing it.
            if (prompt := sequence.tokens[: sequence.turn_start].tobytes()) != self._last_prompt:
                self._last_prompt, self._last_digest = prompt, blake2b(prompt, digest_size=8).digest()
            sequence.family = int.from_bytes(self._last_digest, signed=True) ^ hash(sequence.namespace)
            sequence.indexed = length = sequence.input_length
            if sequence.family not in self._families:
                self._families.append(sequence.family)
                self._backlog.append((sequence.family, _with_context(sequence.tokens, 0, length)[-_LONGEST_TEXT:]))
        return sequence.family


def _most_drafts(sequences: list[Sequence]) -> Ints:
    """A grammar allows none: a wrong draft could exhaust the limits of a lexer that its other sequences share.

    A sequence's last position is never a draft's, since scheduling that takes it out of the batch.
    """
    return np.array([0 if each.matcher else each.max_length - len(each.tokens) - 2 for each in sequences], np.int32)


def _take_new(sequence: Sequence, most: int) -> Tokens:
    """Up to `most` tokens that have not been indexed, after their context. They then count as indexed."""
    start, sequence.indexed = sequence.indexed, min(sequence.indexed + most, len(sequence.tokens))
    return _with_context(sequence.tokens, start, sequence.indexed)


def _with_context(tokens: Tokens, start: int, stop: int) -> Tokens:
    """`tokens[start:stop]` after the `CONTEXT` tokens before them, padded at the start of a text."""
    if start >= CONTEXT:
        return tokens[start - CONTEXT : stop]
    return token_array([-1] * (CONTEXT - start)) + tokens[:stop]
