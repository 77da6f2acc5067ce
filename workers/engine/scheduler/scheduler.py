"""Continuous batching: which sequences the next step serves. Bookkeeping only, and the same on every device."""

from collections import deque
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from scaffolding.workers.common.token_array import Tokens
from scaffolding.workers.engine.scheduler.admission import AdmissionEstimator, OutputLengths
from scaffolding.workers.engine.scheduler.batch import Chunk, DecodeBatch, ForwardBatch
from scaffolding.workers.engine.scheduler.radix_cache import Ints, Node, RadixCache
from scaffolding.workers.engine.scheduler.request_table import RequestTable
from scaffolding.workers.engine.scheduler.sequence import Sequence
from scaffolding.workers.engine.scheduler.shared_prefix import arrange


@dataclass(frozen=True)
class SchedulerConfig:
    cache_tokens: int
    context: int  # tokens in one sequence; at most `cache_tokens`
    max_batch: int  # sequences that run at once
    prefill_tokens: int  # in one step


@dataclass
class SchedulerStats:
    steps: int = 0
    prefilled_tokens: int = 0
    decoded_tokens: int = 0
    preemptions: int = 0
    recomputed_tokens: int = 0  # the part of `prefilled_tokens` that preemption caused
    peak_cache_tokens: int = 0  # held by running sequences


class _Prefill(NamedTuple):
    sequence: Sequence
    row: int
    node: Node  # the new node, whose tokens are to be computed
    tokens: Tokens  # as they were: a later match in the same step may split the node
    slots: Ints


class Scheduler:
    """Prefill covers all of a sequence but its last token, which its first decode feeds. So only decodes sample.

    A chunk enters the prefix tree when it is scheduled, before it is computed. Siblings that arrive together therefore
    find it there, and the rest of a long prompt is just a cache miss in the next step.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.cache = RadixCache(config.cache_tokens)
        self.stats = SchedulerStats()
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}  # oldest first
        # Benchmarks switch these off between jobs, to measure what they are worth.
        self.share_attention = self.enable_prefix_caching = True
        self._rows = RequestTable(config.max_batch, config.context)
        self._decoding: dict[Sequence, None] = {}  # those of `running` that have steps left, in the same order
        self._batch: DecodeBatch | None = None  # of `_decoding` and any that have left it since; None once one joins
        self._lengths = OutputLengths()

    def add(self, sequence: Sequence) -> None:
        assert 0 < len(sequence.tokens) < sequence.max_length <= self.config.context
        if not self.enable_prefix_caching:
            sequence.namespace = object()
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Its memory is available at once, and what it computed stays cached until that memory is needed."""
        self._lengths.note(sequence)
        if sequence.node is None:
            self.waiting.remove(sequence)
        else:
            self._stop(sequence)

    def schedule(self) -> ForwardBatch | None:
        """The next step. The one before it may still be running, but no earlier one."""
        decoding = self._decoding
        prefills: list[_Prefill] = []
        new_rows: list[tuple[int, Ints]] = []
        unfinished = None
        if len(decoding) > self.cache.available:
            # No admission in this step: a preempted sequence's last token is still on the device.
            while len(decoding) > self.cache.available:
                self._preempt(next(reversed(decoding)))
        elif self.waiting and self._rows.free:
            unfinished = self._admit(prefills, new_rows)
        step = self._step(prefills, new_rows) if decoding or prefills else None
        if unfinished:  # only now, or this step's own allocations could have evicted it
            self.cache.release(unfinished)
        return step

    def reset_prefix_cache(self) -> None:
        """Empty the cache, between the jobs of a benchmark."""
        assert not self.running and not self.waiting
        self.cache = RadixCache(self.config.cache_tokens)

    def audit(self) -> None:
        held = [sequence.node for sequence in self.running if sequence.node]
        self.cache.audit(held, [slot for sequence in self.running for slot in self._rows.slots(sequence.row)])
        rows = [*self._rows.free, *(sequence.row for sequence in self.running)]
        assert sorted(rows) == list(range(self.config.max_batch)), "a row is lost or doubled"

    def _stop(self, sequence: Sequence) -> None:
        assert sequence.node is not None
        self.cache.store(sequence.node, sequence.tokens, self._rows.slots(sequence.row), sequence.namespace)
        self._rows.free.append(sequence.row)
        del self.running[sequence]
        sequence.node = None
        self._decoding.pop(sequence, None)

    def _preempt(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self.waiting.appendleft(sequence)
        self.stats.preemptions += 1

    def _admit(self, prefills: list[_Prefill], new_rows: list[tuple[int, Ints]]) -> Node | None:
        """Start waiting sequences in order. Returns the held node of a prompt that needs more chunks, if any."""
        tokens_left = self.config.prefill_tokens
        forecast = AdmissionEstimator(self._lengths.typical(), self._decoding, self._rows.positions.tolist())
        path_slots = cache(Node.path_slots)  # siblings get the same array, which is then uploaded once
        while self.waiting and self._rows.free:
            sequence, row = self.waiting[0], self._rows.free[-1]
            last = len(sequence.tokens) - 1
            node = self.cache.match(sequence.tokens, last, sequence.namespace)
            missing = last - node.end
            forecast.add(sequence, last, alone=missing)
            if (missing and not tokens_left) or not forecast.fits(self.cache.available - missing):
                self.cache.release(node)
                return None
            if count := min(missing, tokens_left):
                tokens, slots = sequence.tokens[node.end : node.end + count], self.cache.allocate(count, in_a_row=True)
                node = self.cache.extend(node, tokens[:], slots, sequence.namespace)
                prefills.append(_Prefill(sequence, row, node, tokens, slots))
                tokens_left -= count
                self._count_prefill(sequence, count)
            new_rows.append((row, path_slots(node)))
            if count < missing:
                return node
            sequence.node, sequence.row, sequence.started = node, self._rows.take(sequence), True
            self.running[sequence] = self._decoding[sequence] = None
            self.waiting.popleft()
            self._batch = None
        return None

    def _count_prefill(self, sequence: Sequence, count: int) -> None:
        self.stats.prefilled_tokens += count
        if sequence.started:
            self.stats.recomputed_tokens += count
        else:
            sequence.prefilled += count

    def _step(self, prefills: list[_Prefill], new_rows: list[tuple[int, Ints]]) -> ForwardBatch:
        if self._batch is None:
            decoding = list(self._decoding)
            self._batch = arrange(decoding, self.cache.root) if self.share_attention else DecodeBatch(decoding, [])
        elif len(self._batch.sequences) > len(self._decoding):
            self._batch = self._batch.only(self._decoding)
        batch = self._batch
        slots = self.cache.allocate(len(batch.sequences))
        tokens, positions = self._rows.feed(batch.rows, slots)
        for index in (exhausted := self._rows.exhausted(batch.rows)):
            del self._decoding[batch.sequences[index]]
        self.stats.steps += 1
        held = self.cache.capacity - self.cache.available
        self.stats.peak_cache_tokens = max(self.stats.peak_cache_tokens, held)
        self.stats.decoded_tokens += len(batch.sequences)
        step = ForwardBatch(batch, [], [], tokens, batch.rows, positions, slots, new_rows, exhausted)
        if prefills:
            _add_chunks(step, prefills)
        return step


def _add_chunks(step: ForwardBatch, prefills: list[_Prefill]) -> None:
    sequences, rows, nodes, tokens, slots = zip(*prefills, strict=True)
    sizes = np.array(list(map(len, tokens)), np.int32)
    stops = len(step.tokens) + np.cumsum(sizes, dtype=np.int32)  # as indices of the step
    shifts = np.array([node.end for node in nodes], np.int32) - stops  # from an index to its position
    positions = np.arange(len(step.tokens), stops[-1], dtype=np.int32) + shifts.repeat(sizes)
    step.chunks, step.prefilling = list(map(Chunk, (stops - sizes).tolist(), sizes.tolist())), list(sequences)
    step.tokens = np.concatenate([step.tokens, np.frombuffer(b"".join(tokens), np.int32)])
    step.rows = np.concatenate([step.rows, np.array(rows, np.int32).repeat(sizes)])
    step.positions = np.concatenate([step.positions, positions])
    step.slots = np.concatenate([step.slots, *slots])
