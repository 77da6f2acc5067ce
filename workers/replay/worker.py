"""Recorded samples and their scores, served as if a model and a reward were running."""

import asyncio
import math
import os
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from scaffolding.concurrency import in_thread
from scaffolding.errors import ConfigError, WorkerError
from scaffolding.types.candidate import FinishReason
from scaffolding.types.sampling import merged
from scaffolding.types.tasks import Delta, GenerateTask, Score, ScoreTask
from scaffolding.worker import Capabilities, Emit, Worker
from scaffolding.workers.replay.assigner import Dealer
from scaffolding.workers.replay.format import Recording, Recordings, Row

_PIECE = 16  # tokens in one delta of a stream


class ReplayWorker(Worker):
    """A generator and a reward that read a file of recordings. A run gets each question's samples in order, once.

    With `tokens_per_second`, each sample takes as long as its tokens would, on the event loop's clock.
    """

    capabilities = Capabilities(generate=True, score=True, continuation=True, images=True, sampling=frozenset({"stop"}))
    capacity = 1024

    def __init__(self, path: str | os.PathLike[str], *, tokens_per_second: float | None = None) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise ConfigError(f"A replay needs a file of recordings, as in replay:FILE; got {path!r:.60}")
        speed = tokens_per_second
        if speed is not None and not (isinstance(speed, int | float) and 0 < speed < math.inf):
            raise ConfigError(f"tokens_per_second must be a number above 0, or None; got {speed!r:.60}")
        self._path = Path(path).expanduser()
        self._file = self._path.resolve()  # workers on one file share a run's dealer, whatever their roles
        self._speed = speed

    @property
    def name(self) -> str:
        return f"replay:{self._path.name}"

    @cached_property
    def _recordings(self) -> Recordings:
        return Recordings(self._path)

    async def start(self) -> None:
        rows = (await in_thread(lambda: self._recordings)).rows.values()
        options = set(self.capabilities.sampling)
        for option, field in (("logprobs", "logprobs"), ("confidence", "confidences")):
            if any(getattr(sample, field) is not None for row in rows for sample in row.samples):
                options.add(option)
        adapters = tuple(dict.fromkeys(sample.adapter for row in rows for sample in row.samples if sample.adapter))
        self.capabilities = self.capabilities.model_copy(update={"sampling": frozenset(options), "adapters": adapters})

    async def generate(self, task: GenerateTask, emit: Emit) -> Delta:
        if task.draw is None and any(task.path[1:]):
            raise ConfigError(f"{self.name} serves nested controllers only as a scaffold's own worker, not wrapped.")
        row = self._recordings.find(task.prompt)
        draw = sum(task.path) if task.draw is None else task.draw
        take = _Take.of(self._recording(row, task, draw), task)
        loop = asyncio.get_running_loop()
        began, sent = loop.time(), 0
        try:
            while True:
                upto = min(sent + _PIECE, take.tokens) if task.stream else take.tokens
                await asyncio.sleep(began + upto / self._speed - loop.time() if self._speed else 0)
                if upto == take.tokens and take.finish_reason != "pruned":
                    return take.piece(sent, None)
                if upto == sent:  # the reader has had its turn to stop where the recorded one did
                    raise ConfigError(
                        f"Sample {draw + 1} of {_label(row)} was cancelled when {self.name} was recorded: lower n, or "
                        "record a method that finishes every sample, such as vote."
                    )
                emit(take.piece(sent, upto))
                sent = upto
        except asyncio.CancelledError:
            if self._speed and (upto := min(int((loop.time() - began) * self._speed), take.tokens)) > sent:
                emit(take.piece(sent, upto))
            raise

    async def score(self, task: ScoreTask) -> Score:
        if task.recorded is not None:
            return Score(value=task.recorded)
        row, text = self._recordings.find(task.candidate.prompt), task.candidate.text
        known = [*row.samples, *(path for step in row.steps or () for path in step.candidates)]
        scores = [score for recording in known if (score := recording.score_of(text)) is not None]
        if not scores and task.candidate.finish_reason == "length":
            raise ConfigError(
                f"{self.name} has no score for a sample of {_label(row)} that was cut short: drop or raise max_tokens "
                "and any token budget, or use another reward."
            )
        if not scores:
            raise ConfigError(f"{self.name} has no score for {text[-60:]!r} in {_label(row)}: use another reward.")
        if len(set(map(repr, scores))) > 1:  # as text, so that NaN equals itself
            raise ConfigError(
                f"{self.name} has several scores for {text!r:.60}, and did not serve it: replay this file as the "
                "generator too."
            )
        return Score(value=scores[0])

    def _launching(self, task: GenerateTask, notes: dict[Hashable, Any]) -> GenerateTask:
        row, dealer, sampling = self._recordings.find(task.prompt), self._dealer(notes), task.sampling
        draw = dealer.draw((row.question, row.images, task.prefix, sampling.adapter), task.path)
        recording = dealer.dealt[task.path] = self._recording(row, task, draw)
        if "max_tokens" not in sampling.model_fields_set:  # a budget then reserves just what this sample needs
            sampling = merged(sampling, {"max_tokens": max(1, _Take.of(recording, task).tokens)})
        return task.model_copy(update={"draw": draw, "sampling": sampling})

    def _scoring(self, task: ScoreTask, source: tuple[int, ...], notes: dict[Hashable, Any]) -> ScoreTask:
        recording = self._dealer(notes).dealt.get(source)
        return task.model_copy(update={"recorded": recording.score_of(task.candidate.text)}) if recording else task

    def _dealer(self, notes: dict[Hashable, Any]) -> Dealer:
        dealer: Dealer = notes.get(self._file) or notes.setdefault(self._file, Dealer(notes["spans"]))
        return dealer

    def _recording(self, row: Row, task: GenerateTask, draw: int) -> Recording:
        if row.steps and task.sampling.adapter is None and (task.prefix or task.sampling.stop):
            recording = self._step(row, task, draw)
        else:
            recording = self._sample(row, task.prefix, task.sampling.adapter, draw)
        if recording.finish_reason == "error":
            raise WorkerError(f"Sample {draw + 1} of {_label(row)} failed when {self.name} was recorded.")
        if recording.finish_reason == "pruned":  # it may lack values for its tokens, and is refused where it ends
            return recording
        if task.sampling.logprobs and recording.logprobs is None:
            raise ConfigError(
                f"{self.name} has no log-probabilities for {_label(row)}. To score, give a reward: for the recorded "
                f"scores, that is --reward replay:{self._path}"
            )
        if task.sampling.confidence and recording.confidences is None:
            raise ConfigError(f"{self.name} has no confidences for {_label(row)}: record a method that asks for them.")
        return recording

    def _sample(self, row: Row, prefix: str, adapter: str | None, draw: int) -> Recording:
        samples = [sample for sample in row.samples if sample.adapter == adapter and sample.text.startswith(prefix)]
        if draw < len(samples):
            return samples[draw]
        # Not a WorkerError, which a vote would survive with fewer samples than it was asked for.
        writers = list(dict.fromkeys(sample.adapter for sample in row.samples))
        if not prefix and writers not in ([], [adapter]):
            writer = "the base model" if adapter is None else f"the adapter {adapter!r:.60}"
            raise ConfigError(
                f"{self.name} has {len(samples)} samples of {_label(row)} by {writer}, and this run asks for more: "
                f"lower n, or deal them as recorded, by with_adapters(names={writers!r:.200})."
            )
        if prefix:
            raise ConfigError(
                f"{self.name} has {len(samples)} samples of {_label(row)} that go on from {prefix[-40:]!r}, and this "
                "run asks for more: a method that branches or adds text needs a live model."
            )
        raise ConfigError(
            f"{self.name} has {len(samples)} samples of {_label(row)}, and this run asks for more: lower n."
        )

    def _step(self, row: Row, task: GenerateTask, draw: int) -> Recording:
        """The k-th draw from a path is the round's k-th candidate, so that ties fall as they did when recorded."""
        rounds, prefix = row.steps or [], task.prefix
        if not prefix and len(rounds) > 1 and not all(path.endswith(task.sampling.stop) for path in rounds[0].kept):
            # Its first steps would pass for whole answers.
            raise _off_the_search(row, f"The steps in {self.name} do not end at {task.sampling.stop[-1]!r}")
        for parents, following in zip([[""], *(step.kept for step in rounds)], rounds, strict=False):
            if prefix in parents:
                if draw < len(following.candidates) and following.candidates[draw].text.startswith(prefix):
                    return following.candidates[draw]
                raise WorkerError(f"In {self.name}, candidate {draw + 1} of this round does not grow from this path.")
        raise _off_the_search(row, f"The search in {self.name} did not go on from {prefix[-40:]!r}")


def _off_the_search(row: Row, cause: str) -> ConfigError:
    rounds = row.steps or []
    width, widest = max(len(step.kept) for step in rounds), max(len(step.candidates) for step in rounds)
    space = min((path[len(path.rstrip()) :] for step in rounds[:-1] for path in step.kept), key=len, default="")
    return ConfigError(
        f"{cause}. To follow the search on {_label(row)}, use a beam with n={width * widest}, branching={widest}, "
        f"max_steps={len(rounds)}" + (f", step={space!r}." if space else " and the recording's own step.")
    )


@dataclass(frozen=True, slots=True)
class _Take:
    """The part of a recording that one task gets."""

    recording: Recording
    task: GenerateTask
    skipped: int  # tokens of the prefix
    tokens: int
    end: int  # in characters, from the start of the recording
    finish_reason: FinishReason

    @classmethod
    def of(cls, recording: Recording, task: GenerateTask) -> "_Take":
        text, start, sampling = recording.text, len(task.prefix), task.sampling
        skipped, end, last = recording.tokens_in(start), len(text), recording.length
        reason: FinishReason = "end" if recording.finish_reason in (None, "error") else recording.finish_reason
        if stops := [at + len(stop) for stop in sampling.stop if (at := text.find(stop, start)) >= 0]:
            end, last, reason = min(stops), recording.tokens_in(min(stops)), "stop"
        if "max_tokens" in sampling.model_fields_set and last - skipped > sampling.max_tokens:
            last, reason = skipped + sampling.max_tokens, "length"
            end = max(start, min(end, recording.characters_in(last)))
        return cls(recording, task, skipped, last - skipped, end, reason)

    def piece(self, first: int, last: int | None) -> Delta:
        """Tokens `first` to `last` of the take. None is its end, and makes this the closing piece."""
        recording, sampling = self.recording, self.task.sampling
        upto = self.tokens if last is None else last
        tokens = slice(self.skipped + first, self.skipped + upto)
        return Delta(
            text=recording.text[self._offset(first) : self.end if last is None else self._offset(last)],
            completion_tokens=upto - first,
            logprobs=tuple((recording.logprobs or ())[tokens]) if sampling.logprobs else None,
            confidences=tuple((recording.confidences or ())[tokens]) if sampling.confidence else None,
            finish_reason=self.finish_reason if last is None else None,
        )

    def _offset(self, tokens: int) -> int:
        start = len(self.task.prefix)
        return max(start, min(self.end, self.recording.characters_in(self.skipped + tokens))) if tokens else start


def _label(row: Row) -> str:
    return f"{row.id or row.question!r:.60}"
