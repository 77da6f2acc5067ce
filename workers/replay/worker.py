"""Recorded samples and their scores, served as if a model and a reward were running."""

import asyncio
import math
import os
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

from pydantic import Field

from scaffolding.concurrency import in_thread
from scaffolding.errors import ConfigError, WorkerError
from scaffolding.runtime.hooks import LaunchHook, RunView
from scaffolding.tracing.span import Span
from scaffolding.types.candidate import FinishReason
from scaffolding.types.prompt import ToolSpec
from scaffolding.types.sampling import Sampling, merged
from scaffolding.types.stop_strings import StopMatcher
from scaffolding.types.tasks import Delta, GenerateTask, Score, ScoreTask
from scaffolding.worker import Capabilities, Emit, Worker
from scaffolding.workers.replay.assigner import SampleAssigner
from scaffolding.workers.replay.format import Recording
from scaffolding.workers.replay.recordings import RecordedQuestion, Recordings

_TOKENS_PER_DELTA = 16  # in a stream


class _AssignedGeneration(GenerateTask):
    """A task that was given its sample at launch. The field stays in this process."""

    sample_index: int = Field(exclude=True)  # among the recordings of the task's input
    recording: Recording = Field(exclude=True, repr=False)
    label: str = Field(exclude=True)


class _AssignedScore(ScoreTask):
    """A task whose candidate was served from a recording, with the score that was recorded for it."""

    recorded: float = Field(exclude=True)


class ReplayWorker(Worker, LaunchHook):
    """A generator and a reward that read a file of recordings. A run gets each question's samples in order, once.

    With `tokens_per_second`, each sample takes as long as its tokens would, on the event loop's clock.
    """

    capabilities = Capabilities(generate=True, score=True, continuation=True, images=True, sampling=frozenset({"stop"}))
    capacity = 1024
    # A `max_tokens` that stands in for the default of live models, as when an evaluation resumes. It cuts no sample.
    _default_limit: int | None = None

    def __init__(self, path: str | os.PathLike[str], *, tokens_per_second: float | None = None) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise ConfigError(f"A replay needs a file of recordings, as in replay:FILE; got {path!r:.60}")
        speed = tokens_per_second
        if speed is not None and not (isinstance(speed, int | float) and 0 < speed < math.inf):
            raise ConfigError(f"tokens_per_second must be a number above 0, or None; got {speed!r:.60}")
        self._path = Path(path).expanduser()
        self._file = self._path.resolve()  # Workers on one file share a run's assigner, whatever their roles.
        self._speed = speed

    @property
    def name(self) -> str:
        return f"replay:{self._path.name}"

    @cached_property
    def _recordings(self) -> Recordings:
        return Recordings(self._path)

    async def start(self) -> None:
        recordings = await in_thread(lambda: self._recordings)
        options = set(self.capabilities.sampling)
        if recordings.thinks:
            options.add("thinking")
        for option, field in (("logprobs", "logprobs"), ("confidence", "confidences")):
            if field in recordings.extras:
                options.add(option)
        adapters = tuple(recordings.adapters)
        found = {"sampling": frozenset(options), "adapters": adapters, "thinks": recordings.thinks}
        self.capabilities = self.capabilities.model_copy(update=found)

    def _refuse(self, sampling: Sampling, continues: bool, tools: tuple[ToolSpec, ...]) -> None:
        if sampling.thinking is False and self.capabilities.thinks:
            raise ConfigError(f"{self.name} cannot turn thinking off: its samples were recorded with their thoughts.")

    async def generate(self, task: GenerateTask, emit: Emit) -> Delta:
        if isinstance(task, _AssignedGeneration):
            index, recording, label = task.sample_index, task.recording, task.label
        elif any(task.path[1:]):
            raise ConfigError(f"{self.name} serves nested controllers only as a scaffold's own worker, not wrapped.")
        else:  # Another worker wraps this one, so the hook was not called. A flat method's path is the sample's number.
            index, row = sum(task.path), self._recordings.find(task.prompt)
            recording, label = self._recording(row, task, index), row.label
        whole = "max_tokens" not in task.sampling.model_fields_set
        excerpt = _Excerpt.of(recording, task, whole=whole)
        loop = asyncio.get_running_loop()
        began, sent = loop.time(), 0
        try:
            while True:
                upto = min(sent + _TOKENS_PER_DELTA, excerpt.tokens) if task.stream else excerpt.tokens
                await asyncio.sleep(began + upto / self._speed - loop.time() if self._speed else 0)
                if upto == excerpt.tokens and excerpt.finish_reason != "pruned":
                    return excerpt.delta(sent, None)
                if upto == sent:  # The reader has seen all the text, and did not stop where the recorded run did.
                    raise ConfigError(
                        f"Sample {index + 1} of {label} was cancelled when {self.name} was recorded: lower n, or "
                        "record a method that finishes every sample, such as vote."
                    )
                emit(excerpt.delta(sent, upto))
                sent = upto
        except asyncio.CancelledError:
            if self._speed and (upto := min(int((loop.time() - began) * self._speed), excerpt.tokens)) > sent:
                emit(excerpt.delta(sent, upto))
            raise

    async def score(self, task: ScoreTask) -> Score:
        if isinstance(task, _AssignedScore):
            return Score(value=task.recorded)
        row, text = self._recordings.find(task.candidate.prompt), task.candidate.text
        known = chain(row.samples(), (path for step in row.steps for path in step.candidates))
        scores = [score for recording in known if (score := recording.score_of(text)) is not None]
        if not scores and task.candidate.finish_reason == "length":
            raise ConfigError(
                f"{self.name} has no score for a sample of {row.label} that was cut short: drop or raise max_tokens "
                "and any token budget, or use another reward."
            )
        if not scores:
            raise ConfigError(f"{self.name} has no score for {text[-60:]!r} in {row.label}: use another reward.")
        if len(set(map(repr, scores))) > 1:  # as text, so that NaN equals itself
            raise ConfigError(
                f"{self.name} has several scores for {text!r:.60}, and did not serve it: replay this file as the "
                "generator too."
            )
        return Score(value=scores[0])

    def _launch_generation(self, task: GenerateTask, span: Span, run: RunView) -> GenerateTask:
        """Assign recordings in launch order, so that the timing of queues and budgets cannot change a replay."""
        row, sampling, assigner = self._recordings.find(task.prompt), task.sampling, self._assigner(run)
        index = assigner.next_index((row.key, task.prefix, sampling.adapter), task.path)
        recording = assigner.assigned[task.path] = self._recording(row, task, index)
        if "max_tokens" not in sampling.model_fields_set or sampling.max_tokens == self._default_limit:
            # A budget then reserves only what this sample needs.
            sampling = merged(sampling, {"max_tokens": max(1, _Excerpt.of(recording, task, whole=True).tokens)})
        assigned = {"sampling": sampling, "sample_index": index, "recording": recording, "label": row.label}
        return _AssignedGeneration.model_validate(dict(task) | assigned)

    def _launch_score(self, task: ScoreTask, span: Span, run: RunView) -> ScoreTask:
        """Two recordings may have the same text and different scores, so take that of the one that was served."""
        recording = None if span.source is None else self._assigner(run).assigned.get(run.spans[span.source].path)
        score = recording.score_of(task.candidate.text) if recording else None
        return task if score is None else _AssignedScore(candidate=task.candidate, recorded=score)

    def _assigner(self, run: RunView) -> SampleAssigner:
        if self._file not in run.state:
            run.state[self._file] = SampleAssigner(run.spans)
        assigner: SampleAssigner = run.state[self._file]
        return assigner

    def _recording(self, row: RecordedQuestion, task: GenerateTask, index: int) -> Recording:
        if task.sampling.adapter is None and (task.prefix or task.sampling.stop_in_thought) and row.steps:
            recording = self._step(row, task, index)
        else:
            recording = self._sample(row, task.prefix, task.sampling.adapter, index)
        if recording.finish_reason == "error":
            raise WorkerError(f"Sample {index + 1} of {row.label} failed when {self.name} was recorded.")
        if recording.finish_reason == "pruned":  # It may lack per-token values. `generate` refuses it at its end.
            return recording
        if task.sampling.logprobs and recording.logprobs is None:
            raise ConfigError(
                f"{self.name} has no log-probabilities for {row.label}. To score, give a reward: for the recorded "
                f"scores, that is --reward replay:{self._path}"
            )
        if task.sampling.confidence and recording.confidences is None:
            raise ConfigError(f"{self.name} has no confidences for {row.label}: record a method that asks for them.")
        return recording

    def _sample(self, row: RecordedQuestion, prefix: str, adapter: str | None, index: int) -> Recording:
        if sample := next(row.samples_from(prefix, adapter, index), None):
            return sample
        # This is a ConfigError, because after a WorkerError a vote would go on with fewer samples than were asked for.
        count, writers = sum(1 for _ in row.samples_from(prefix, adapter)), row.adapters
        if not prefix and writers not in ([], [adapter]):
            writer = "the base model" if adapter is None else f"the adapter {adapter!r:.60}"
            raise ConfigError(
                f"{self.name} has {count} samples of {row.label} by {writer}, and this run asks for more: "
                f"lower n, or deal them as recorded, by with_adapters(names={writers!r:.200})."
            )
        if prefix:
            raise ConfigError(
                f"{self.name} has {count} samples of {row.label} that go on from {prefix[-40:]!r}, and this "
                "run asks for more: a method that branches or adds text needs a live model."
            )
        raise ConfigError(f"{self.name} has {count} samples of {row.label}, and this run asks for more: lower n.")

    def _step(self, row: RecordedQuestion, task: GenerateTask, index: int) -> Recording:
        """A step of a recorded search. The k-th request gets the round's k-th candidate, so ties fall as recorded."""
        rounds, prefix = row.steps, task.prefix
        if not prefix and len(rounds) > 1 and not all(path.endswith(task.sampling.stop) for path in rounds[0].kept):
            # Otherwise the recorded first steps would be taken for whole answers.
            raise _off_the_search(row, f"The steps in {self.name} do not end at {task.sampling.stop[-1]!r}")
        for parents, following in zip([[""], *(step.kept for step in rounds)], rounds, strict=False):
            if prefix in parents:
                if index < len(following.candidates) and following.candidates[index].text.startswith(prefix):
                    return following.candidates[index]
                raise WorkerError(f"In {self.name}, candidate {index + 1} of this round does not grow from this path.")
        raise _off_the_search(row, f"The search in {self.name} did not go on from {prefix[-40:]!r}")


def _off_the_search(row: RecordedQuestion, cause: str) -> ConfigError:
    rounds = row.steps
    width, widest = max(len(step.kept) for step in rounds), max(len(step.candidates) for step in rounds)
    space = min((path[len(path.rstrip()) :] for step in rounds[:-1] for path in step.kept), key=len, default="")
    return ConfigError(
        f"{cause}. To follow the search on {row.label}, use a beam with n={width * widest}, branching={widest}, "
        f"max_steps={len(rounds)}" + (f", step={space!r}." if space else " and the recording's own step.")
    )


@dataclass(frozen=True, slots=True)
class _Excerpt:
    """The part of a recording that one task gets."""

    recording: Recording
    task: GenerateTask
    skipped: int  # tokens of the prefix
    tokens: int
    end: int  # in characters, from the start of the recording
    finish_reason: FinishReason

    @classmethod
    def of(cls, recording: Recording, task: GenerateTask, *, whole: bool) -> "_Excerpt":
        """With `whole`, the task's `max_tokens` is ignored."""
        text, start, sampling = recording.text, len(task.prefix), task.sampling
        skipped, end, last = recording.tokens_in(start), len(text), recording.length
        reason: FinishReason = "end" if recording.finish_reason in (None, "error") else recording.finish_reason
        matcher = StopMatcher(sampling, task.prefix, recording.thought_opener or "")
        if (stop := matcher.push(text[start:])) is not None:
            end, last, reason = start + stop, recording.tokens_in(start + stop), "stop"
        if not whole and last - skipped > sampling.max_tokens:
            last, reason = skipped + sampling.max_tokens, "length"
            end = max(start, min(end, recording.characters_in(last)))
        return cls(recording, task, skipped, last - skipped, end, reason)

    def delta(self, first: int, last: int | None) -> Delta:
        """The delta for tokens `first` to `last`. With `last` None, it runs to the end and has the finish reason."""
        recording, sampling = self.recording, self.task.sampling
        upto = self.tokens if last is None else last
        tokens = slice(self.skipped + first, self.skipped + upto)
        return Delta(
            text=recording.text[self._offset(first) : self.end if last is None else self._offset(last)],
            thought_opener="" if first else recording.thought_opener or "",
            completion_tokens=upto - first,
            logprobs=tuple((recording.logprobs or ())[tokens]) if sampling.logprobs else None,
            confidences=tuple((recording.confidences or ())[tokens]) if sampling.confidence else None,
            finish_reason=self.finish_reason if last is None else None,
        )

    def _offset(self, tokens: int) -> int:
        start = len(self.task.prefix)
        return max(start, min(self.end, self.recording.characters_in(self.skipped + tokens))) if tokens else start
