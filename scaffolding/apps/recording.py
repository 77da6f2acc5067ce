"""`--record`: writes the samples of live runs in the format that `replay:FILE` reads."""

import gzip
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from scaffolding.apps.model_identities import Identities, differences
from scaffolding.errors import ConfigError
from scaffolding.runtime.result import Result
from scaffolding.tracing.lineage import source_of
from scaffolding.tracing.span import Span
from scaffolding.types.base import escape_surrogates
from scaffolding.types.candidate import Candidate
from scaffolding.types.image import Image
from scaffolding.workers.common import files
from scaffolding.workers.replay.format import Recording, Row
from scaffolding.workers.replay.row_file import Place, RowFile


class Heading(BaseModel):
    """A row without its samples, which is quicker to read."""

    id: str | None = None
    seed: int | None = None
    models: Identities = {}
    failed: bool = False


class Recorder:
    """Appends one row for each run to a JSONL file, which is gzipped if its name ends in `.gz`.

    The constructor checks the path and writes nothing, so create it before loading any model. It refuses an existing
    file that is not one of our recordings. Several processes may add to one file.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = file = Path(path).expanduser()
        self._file: RowFile | None = None
        self._recorded_models: Identities = {}
        self._models: Identities = {}
        self._has_reward = False
        if not file.parent.is_dir():
            raise ConfigError(f"Cannot record to {file}: its folder does not exist.")
        if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
            raise ConfigError(f"Cannot record to {file}: it is not a writable file.")
        self._read_new_rows()

    def use_models(self, models: Identities, *, has_reward: bool) -> None:
        """Say which models the runs will come from. It raises if the file holds another's samples or scores."""
        self._models, self._has_reward = models, has_reward
        self._check({role: each for role, each in models.items() if has_reward or role != "reward"})

    def add(
        self, question: str, gold: str | None, id: str | None, result: Result, images: Sequence[Image] = ()
    ) -> bool:
        """Append a run, unless none of its samples finished, and say whether it did. `question` has no instruction."""
        row = row_of(question, gold, id, result)
        row.images = tuple(image.digest for image in images) or None
        return self._append(row, result)

    def _append(self, row: Row, result: Result) -> bool:
        if not any(sample.finished for sample in row.samples):
            return False
        try:
            with self.path.open("ab", buffering=0) as file:
                _lock(file.fileno())
                known = self._read_new_rows()
                self._name_models(row, result)
                gzipped = known.is_gzipped if known and known.size else self.path.suffix.lower() == ".gz"
                if known and known.end < known.size:  # A kill or a full disk tore the last row.
                    file.truncate(known.end)
                for number, line in enumerate(_lines(row)):
                    line = b"\n" + line if known and known.lacks_newline and not number else line
                    data = gzip.compress(line, compresslevel=6, mtime=0) if gzipped else line
                    if (written := file.write(data)) != len(data):
                        file.truncate(file.tell() - written)
                        raise ConfigError(f"Cannot record to {self.path}: the disk is full.")
        except OSError as error:
            raise ConfigError(f"Cannot record to {self.path}: {error.strerror}.") from None
        return True

    def _name_models(self, row: Row, result: Result) -> None:
        used = {span.name for span in result.trace.spans if span.kind in ("generate", "score") and span.attempts}
        models = {role: identity for role, identity in self._models.items() if role in used}
        # Without a reward, scores are mean log-probabilities, which a replay works out again.
        if not self._has_reward and any(differences(self._recorded_models, {"reward": models.get("reward", {})})):
            del models["reward"]
            for sample in row.samples:
                sample.score = None
        self._check(models)
        row.models = models or None

    def _check(self, models: Identities) -> None:
        if found := list(differences(self._recorded_models, models)):
            raise ConfigError(
                f"Cannot record to {self.path}, which holds another model's work: {'; '.join(found)}. Name a new file."
            )

    def _read_new_rows(self) -> RowFile | None:
        if not self.path.is_file():
            return None
        if self._file is None or not self._file.is_at(self.path):
            self._file = RowFile(self.path)
            self._forget_rows()
        something_else = ConfigError(f"Cannot record to {self.path}: it holds something else. Name a new file.")
        if not self._file.is_ours:
            raise something_else
        is_first = not self._file.end
        for place, line in self._file.lines():
            try:
                if is_first:
                    Row.model_validate_json(line)
                self._note_row(place, Heading.model_validate_json(line))
            except ValueError:
                if is_first:
                    raise something_else from None
            is_first = False
        return self._file

    def _note_row(self, place: Place, heading: Heading) -> None:
        for role, identity in heading.models.items():
            self._recorded_models[role] = identity | self._recorded_models.get(role, {})

    def _forget_rows(self) -> None:
        self._recorded_models = {}


def _lock(descriptor: int) -> None:
    """Hold the file until it is closed, so that a row that another process is writing is not taken for a torn one."""
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)


def _lines(row: Row, first: int = 0) -> Iterator[bytes]:
    """Yield the row, split in several if it is too long to read back. A reader joins those by their seed."""
    gaps = [Recording(text="", adapter=each.adapter, finish_reason="pruned") for each in row.samples[:first]]
    part = row.model_copy(update={"samples": gaps + row.samples[first:]})
    line = part.model_dump_json(exclude_none=True).encode() + b"\n"
    if len(line) < files.MAX_BYTES:
        yield line
        return
    del line
    if (middle := (first + len(row.samples)) // 2) == first:
        raise ConfigError(f"Cannot record a sample of more than {files.MAX_BYTES // 2**20} MiB.")
    yield from _lines(row.model_copy(update={"samples": row.samples[:middle]}), first)
    yield from _lines(row, middle)


def row_of(question: str, gold: str | None, id: str | None, result: Result) -> Row:
    """Build a run's row, which holds every sample in launch order.

    For a method that generates in steps, such as a search, the row holds the complete candidates that it chose from.
    """
    spans = list(result.trace.spans)
    generations = [span for span in spans if span.kind == "generate"]
    if any(span.source is not None or span.prompt is not None or span.inserted for span in generations):
        samples = [_of_candidate(candidate, candidate.score) for candidate in result.candidates]
        for sample, candidate in zip(samples, result.candidates, strict=True):
            sample.adapter = _joined(span.adapter for span in _turn_of(candidate, spans) or generations)
    else:
        candidates = {source_of(candidate, spans): candidate for candidate in _all(result.candidates)}
        scores = {span.source: span.score for span in spans if span.kind == "score" and span.status == "ok"}
        # A recording replays one model, so only the first role that generated is kept.
        own = sorted((span for span in generations if span.name == generations[0].name), key=lambda span: span.path)
        while own and not own[-1].attempts:
            own.pop()
        samples = [_of_span(span, candidates.get(span.id), scores.get(span.id)) for span in own]
        for sample, span in zip(samples, own, strict=True):
            sample.adapter = span.adapter
    failed = result.stop_reason == "error" or None
    return Row(id=id, question=question, answer=gold, seed=result.seed, failed=failed, samples=samples)


def _turn_of(candidate: Candidate, spans: list[Span]) -> list[Span]:
    """Return the generation spans that wrote the candidate's text, last first."""
    turn, source = [], source_of(candidate, spans)
    while source is not None:
        turn.append(span := spans[source])
        source = span.source if span.prompt is None else None
    return turn


def _joined(adapters: Iterable[str | None]) -> str | None:
    """Name the adapter of a text. One that several adapters wrote gets a combined name, such as "a+b"."""
    names = set(adapters)
    return "+".join(sorted(name or "base" for name in names)) if len(names) > 1 else next(iter(names), None)


def _all(candidates: Iterable[Candidate]) -> Iterator[Candidate]:
    """Yield nested candidates, outermost first.

    A caller that keeps the last one for each span so gets the innermost, which is closest to the model's own output.
    """
    for candidate in candidates:
        yield candidate
        yield from _all(candidate.candidates)


def _of_span(span: Span, candidate: Candidate | None, score: float | None) -> Recording:
    """Record a sample from its candidate if possible, because only candidates hold per-token values.

    A sample that no controller kept has only its span.
    """
    if candidate and (candidate.text == span.text or candidate.finish_reason == "pruned"):
        return _of_candidate(candidate, score)
    reason = span.finish_reason if span.status == "ok" else "error" if span.status == "failed" else "pruned"
    return Recording(
        text=escape_surrogates(span.text),
        thought_opener=span.thought_opener,
        tokens=span.completion_tokens,
        finish_reason=reason,
        score=score,
    )


def _of_candidate(candidate: Candidate, score: float | None) -> Recording:
    def each_token(values: tuple[float, ...] | None) -> list[float] | None:
        return list(values) if values is not None and len(values) == candidate.tokens else None

    return Recording(
        text=escape_surrogates(candidate.text),
        thought_opener=candidate.thought_opener,
        tokens=candidate.tokens,
        finish_reason=candidate.finish_reason,
        score=score,
        logprobs=each_token(candidate.logprobs),
        confidences=each_token(candidate.confidences),
    )
