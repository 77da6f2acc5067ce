"""`--record`: writes the samples of live runs in the format that `replay:FILE` reads."""

import gzip
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from scaffolding.errors import ConfigError
from scaffolding.runtime.result import Result
from scaffolding.tracing.lineage import source_of
from scaffolding.tracing.span import Span
from scaffolding.types.base import escape_surrogates
from scaffolding.types.candidate import Candidate
from scaffolding.types.image import Image
from scaffolding.workers.common.files import read_bytes
from scaffolding.workers.replay.format import VERSION, Recording, Row

_ROW_PREFIX = f'{{"version":{VERSION},'.encode()


class Recorder:
    """Appends one row for each run to a JSONL file, which is gzipped if its name ends in `.gz`.

    The constructor checks the path and writes nothing, so create it before loading any model. It refuses an existing
    file that is not one of our recordings.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = file = Path(path).expanduser()
        self._gzipped = file.suffix.lower() == ".gz"
        self._partial_bytes = 0  # This is the length of a last row that a kill or a full disk left incomplete.
        self._missing_newline = b""  # This is b"\n" if an editor stripped the newline from the last row.
        if not file.parent.is_dir():
            raise ConfigError(f"Cannot record to {file}: its folder does not exist.")
        if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
            raise ConfigError(f"Cannot record to {file}: it is not a writable file.")
        if file.is_file() and (data := read_bytes(file)):
            with file.open("rb") as stored:
                self._gzipped = stored.read(2) == b"\x1f\x8b"
            if not (data.startswith(_ROW_PREFIX) and _is_row(data.partition(b"\n")[0])):
                raise ConfigError(f"Cannot record to {file}: it holds something else. Name a new file.")
            last = data.rpartition(b"\n")[2]
            self._partial_bytes = 0 if self._gzipped or _is_row(last) else len(last)
            self._missing_newline = b"\n" if last and not self._partial_bytes else b""

    def add(
        self, question: str, gold: str | None, id: str | None, result: Result, images: Sequence[Image] = ()
    ) -> None:
        """Append a run, unless none of its samples finished. `question` excludes the instruction."""
        row = row_of(question, gold, id, result)
        row.images = tuple(image.digest for image in images) or None
        if all(sample.finish_reason in ("error", "pruned") for sample in row.samples):
            return
        line = self._missing_newline + row.model_dump_json(exclude_none=True).encode() + b"\n"
        data = gzip.compress(line, mtime=0) if self._gzipped else line
        try:
            with self._path.open("ab", buffering=0) as file:
                size = file.tell() - self._partial_bytes
                if self._partial_bytes:
                    file.truncate(size)
                self._partial_bytes = 0
                # A row is a single write, so that rows from two processes cannot interleave.
                if file.write(data) != len(data):
                    file.truncate(size)
                    raise ConfigError(f"Cannot record to {self._path}: the disk is full.")
        except OSError as error:
            raise ConfigError(f"Cannot record to {self._path}: {error.strerror}.") from None
        self._missing_newline = b""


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
    return Row(id=id, question=question, answer=gold, seed=result.seed, samples=samples)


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


def _is_row(line: bytes) -> bool:
    try:
        Row.model_validate_json(line)
    except ValueError:
        return False
    return True
