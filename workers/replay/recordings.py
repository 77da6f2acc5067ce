"""An index of a recording by question. Samples stay in the file, and a row is read when one of them is needed."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import islice
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import ValidationError

from scaffolding.errors import ConfigError, PromptError
from scaffolding.reasoning.formats import FORMATS
from scaffolding.reasoning.parser import ReasoningParser, parse_turn
from scaffolding.types.prompt import Prompt
from scaffolding.workers.replay.format import EXTRAS, STEP, Recording, Round, Row
from scaffolding.workers.replay.row_file import Place, RowFile, content_of

K = TypeVar("K")
V = TypeVar("V")

_CACHED_BYTES = 2**25  # of rows, as JSON
_CACHED_SAMPLES = 2**17  # in the indices of questions


@dataclass(slots=True)
class _Entry:
    """One sample of a question. A run that was recorded twice has it in two rows, perhaps once with a score."""

    sources: list[tuple[Place, int]]  # a row, and an index in its samples
    adapter: str | None
    text_hash: int | None  # None if it did not finish


@dataclass
class _Run:
    failed: bool
    entries: list[_Entry] = field(default_factory=list)

    def matches(self, entries: list[_Entry]) -> bool:
        return all(
            mine.adapter == theirs.adapter
            and (None in (mine.text_hash, theirs.text_hash) or mine.text_hash == theirs.text_hash)
            for mine, theirs in zip(self.entries, entries, strict=False)
        )

    def merge(self, entries: list[_Entry]) -> None:
        for index, (mine, theirs) in enumerate(zip(self.entries, entries, strict=False)):
            if mine.text_hash is None and theirs.text_hash is not None:
                self.entries[index] = theirs
            elif theirs.text_hash is not None:
                mine.sources += theirs.sources
        self.entries += entries[len(self.entries) :]


class RecordedQuestion:
    """The rows with one question and the same images, as one list of samples in file order.

    A run that was recorded twice, as after a resume, gives its samples once. What a failed run finished comes last.
    """

    def __init__(self, key: bytes, places: list[Place], read: Callable[[Place], Row]) -> None:
        self.key, self._read, self.first_place = key, read, places[0]
        self.label = f"{read(places[0]).id or read(places[0]).question!r:.60}"
        self._search: Place | None = None
        rows = []
        for place in places:
            row = read(place)
            self._search = self._search or (place if row.steps else None)
            entries = [
                _Entry([(place, index)], sample.adapter, hash(sample.text) if sample.finished else None)
                for index, sample in enumerate(row.samples)
            ]
            rows.append((bool(row.failed), row.seed, entries))
        runs: list[_Run] = []
        by_seed: dict[int | None, list[_Run]] = {}
        for failed, seed, entries in sorted(rows, key=lambda row: row[0]):
            alike = [] if seed is None else by_seed.setdefault(seed, [])
            if (run := next((run for run in alike if run.matches(entries)), None)) is None:
                runs.append(run := _Run(failed))
                alike.append(run)
            run.merge(entries)
        self._entries = [each for run in runs for each in run.entries if each.text_hash is not None or not run.failed]
        self._by_adapter: dict[str | None, list[_Entry]] = {}
        for entry in self._entries:
            self._by_adapter.setdefault(entry.adapter, []).append(entry)

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def adapters(self) -> list[str | None]:
        return list(self._by_adapter)

    @property
    def steps(self) -> list[Round]:
        return self._read(self._search).steps or [] if self._search else []

    def samples(self) -> Iterator[Recording]:
        return map(self._sample, self._entries)

    def samples_from(self, prefix: str, adapter: str | None, skipped: int = 0) -> Iterator[Recording]:
        """Yield the samples of an adapter that begin with `prefix`, except for the first `skipped`."""
        entries = self._by_adapter.get(adapter, [])
        if not prefix:
            return (self._sample(entries[index]) for index in range(skipped, len(entries)))
        return islice((each for each in map(self._sample, entries) if each.text.startswith(prefix)), skipped, None)

    def _sample(self, entry: _Entry) -> Recording:
        copies = (self._read(place).samples[index] for place, index in entry.sources)
        sample = next(copies)
        for later in copies:
            sample = later.model_copy(update=sample.model_dump(include=set(EXTRAS), exclude_none=True))
        return sample


class Recordings:
    """A file's questions. The constructor checks every row, and keeps only where each is."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, RowFile(path)
        self._places: dict[bytes, list[Place]] = {}
        self._rows = _RecentlyUsed[Place, Row](_CACHED_BYTES)
        self._questions = _RecentlyUsed[bytes, RecordedQuestion](_CACHED_SAMPLES)
        self.thinks = False
        self.extras: set[str] = set()  # those of `EXTRAS` that some sample has
        self.adapters: dict[str, None] = {}  # in order
        openers = Counter[str]()
        for number, (place, line) in enumerate(self._file.lines(), 1):
            if line := content_of(line):
                row = self._parse(line, number)
                self._places.setdefault(_key(row.question, row.images or ()), []).append(place)
                for sample in row.samples:
                    self._note(sample, openers)
        if not self._places:
            raise ConfigError(f"{path} holds no recordings.")
        self._usual_opener = max(openers, key=openers.__getitem__, default="")

    def find(self, prompt: Prompt) -> RecordedQuestion:
        """The prompt's question. Failing that, paragraphs are dropped from its end, as an instruction is."""
        question, images = prompt.question, tuple(image.digest for image in prompt.images)
        text = question.replace("\r\n", "\n")
        text = text if images else text.strip()  # Images may come with no question.
        while (key := _key(text, images)) not in self._places:
            text, found, _ = text.rstrip().rpartition(STEP)
            if not found:
                shown = " with these images" if images else ""
                raise PromptError(f"{self._path} has no recording of the question {question!r:.80}{shown}")
        return self._question(key)

    def rows(self) -> Iterator[Row]:
        """Yield a row for each question, with all of its samples."""
        for question in map(self._question, self._places):
            pooled = {"samples": list(question.samples()), "steps": question.steps or None}
            yield self._row(question.first_place).model_copy(update=pooled)

    def _note(self, sample: Recording, openers: Counter[str]) -> None:
        if (opener := sample.thought_opener) is None:
            opener = _missing_opener(sample.text)
            if sample.finish_reason in (None, "end"):
                openers[opener] += 1
        self.thinks = self.thinks or bool(parse_turn(sample.text, opener).thought)
        self.extras.update(name for name in EXTRAS if getattr(sample, name) is not None)
        if sample.adapter:
            self.adapters[sample.adapter] = None

    def _question(self, key: bytes) -> RecordedQuestion:
        if (question := self._questions.get(key)) is None:
            question = RecordedQuestion(key, self._places[key], self._row)
            self._questions.put(key, question, len(question) + 1)
        return question

    def _row(self, place: Place) -> Row:
        if (row := self._rows.get(place)) is None:
            row = Row.model_validate_json(line := content_of(self._file.line_at(place)))
            for sample in row.samples:
                self._infer_opener(sample)
            self._rows.put(place, row, len(line) + 500 * len(row.samples))  # That is what an empty sample takes.
        return row

    def _infer_opener(self, sample: Recording) -> None:
        """Fill in an opener that the file does not give, so that a guess in a thought that is cut off casts no vote.

        A whole sample shows its opener by a closing tag without an opening one. An unfinished sample may end before
        that tag, so it takes the opener that most whole samples show.
        """
        if sample.thought_opener is None:
            whole = sample.finish_reason in (None, "end")
            sample.thought_opener = _missing_opener(sample.text) or ("" if whole else self._usual_opener)

    def _parse(self, line: bytes, number: int) -> Row:
        try:
            return Row.model_validate_json(line)
        except ValidationError as error:
            fault = error.errors()[0]
            name = ".".join(map(str, fault["loc"])) or "the row"
            reason = fault["msg"].removeprefix("Value error, ").replace("line 1 column", "column")
            raise ConfigError(f"{self._path}, line {number} is not a recording: {name}: {reason}.") from None


class _RecentlyUsed(Generic[K, V]):
    """An LRU cache that is bounded by its values' sizes. It keeps the last two, however large."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._items = OrderedDict[K, tuple[V, int]]()

    def get(self, key: K) -> V | None:
        if (item := self._items.pop(key, None)) is None:
            return None
        self._items[key] = item
        return item[0]

    def put(self, key: K, value: V, size: int) -> None:
        self._items[key] = value, size
        self._room -= size
        while self._room < 0 and len(self._items) > 2:
            self._room += self._items.popitem(last=False)[1][1]


def _missing_opener(text: str) -> str:
    if not any(each.closer in text for each in FORMATS):
        return ""
    parser = ReasoningParser()
    kind, tag = next((part for part in (*parser.push(text), *parser.flush()) if part.kind != "final"), ("", ""))
    return next((each.opener for each in FORMATS if each.closer == tag), "") if kind == "late closer" else ""


def _key(question: str, images: tuple[str, ...]) -> bytes:
    text = question.replace("\r\n", "\n").strip()
    return blake2b(f"{images}{text}".encode(errors="surrogatepass"), digest_size=16).digest()
