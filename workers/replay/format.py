"""The stored format of recorded samples: JSON Lines, one question a row."""

import codecs
import io
from collections import Counter
from pathlib import Path
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import AfterValidator, BaseModel, ConfigDict, NonNegativeInt, ValidationError, model_validator

from scaffolding.errors import ConfigError, PromptError
from scaffolding.reasoning.formats import FORMATS
from scaffolding.reasoning.parser import ReasoningParser, parse_turn
from scaffolding.types.candidate import FinishReason
from scaffolding.types.prompt import Prompt
from scaffolding.workers.common.files import read_bytes

VERSION = 1
STEP = "\n\n"  # what `step_scores` split a text on, and what comes between a question and an instruction
_EXTRAS = ("score", "step_scores", "logprobs", "confidences")  # stored only if the recorded method asked for them
_CHARACTERS_A_TOKEN = 4  # the usual rule of thumb, for files that hold no counts

Holding: TypeAlias = tuple[int, str | None, str]  # a sample's place, its adapter, and the name of a field


class _Stored(BaseModel):
    model_config = ConfigDict(extra="ignore", ser_json_inf_nan="strings", coerce_numbers_to_str=True)


class Recording(_Stored):
    """One sample. Token boundaries are not stored, so tokens are assumed to be spread evenly over the text."""

    text: str
    # The tag with which the chat template opened the thought, or "" if it did not. None if the file does not say.
    thought_opener: str | None = None
    adapter: str | None = None  # the adapter that wrote it; None is the base model
    tokens: NonNegativeInt | None = None
    finish_reason: FinishReason | Literal["error"] | None = None  # "error" keeps the place of a sample that failed
    score: float | None = None
    step_scores: list[float] | None = None
    logprobs: list[float] | None = None
    confidences: list[float] | None = None

    @model_validator(mode="after")
    def _one_value_a_token(self) -> Self:
        if any(values is not None and len(values) != self.length for values in (self.logprobs, self.confidences)):
            raise ValueError(f"logprobs and confidences need one value for each of the {self.length} tokens")
        return self

    @property
    def length(self) -> int:
        """In tokens."""
        if self.tokens is not None:
            return self.tokens
        return len(self.logprobs or self.confidences or ()) or -(-len(self.text) // _CHARACTERS_A_TOKEN)

    def tokens_in(self, characters: int) -> int:
        return -(-characters * self.length // len(self.text)) if characters else 0

    def characters_in(self, tokens: int) -> int:
        return max(1, tokens * len(self.text) // self.length) if tokens else 0

    def score_of(self, text: str) -> float | None:
        """The score of this sample if `text` is all of it, or of its first steps if `text` ends where one does."""
        steps = self.step_scores or ()
        if text == self.text and self.score is not None:
            return self.score
        if not steps or not self.text.startswith(text):
            return None
        ends_a_step = text == self.text or text.endswith(STEP) or self.text.startswith(STEP, len(text))
        index = (text if text == self.text else text.removesuffix(STEP)).count(STEP)
        return steps[index] if ends_a_step and index < len(steps) else None


class Round(_Stored):
    """One round of a recorded search. Each text is a whole path."""

    candidates: list[Recording]
    kept: list[str]


def _readable(version: int) -> int:
    if version != VERSION:
        raise ValueError(f"this release reads version {VERSION}, not {version}, so upgrade Scaffolding")
    return version


class Row(_Stored):
    version: Annotated[int, AfterValidator(_readable)] = VERSION
    id: str | None = None
    question: str
    images: tuple[str, ...] | None = None  # the `digest` of each image in the prompt
    answer: object = None  # the gold answer, which a replay never reads
    seed: int | None = None  # of the run that was recorded
    samples: list[Recording]
    steps: list[Round] | None = None

    def holdings(self) -> set[Holding]:
        """Which fields each finished sample has."""
        samples = {index: self.samples[index] for index in _finished(self)}
        return {
            (index, sample.adapter, name)
            for index, sample in samples.items()
            for name in ("text", *_EXTRAS)
            if getattr(sample, name) is not None
        }


class Recordings:
    """A file's rows, by question and images. Rows with the same are one row, with their samples in file order."""

    def __init__(self, path: Path) -> None:
        self._path = path
        alike: dict[tuple[str, ...], list[Row]] = {}
        for number, line in enumerate(io.BytesIO(read_bytes(path)), 1):
            if line := line.removeprefix(codecs.BOM_UTF8).strip():
                row = self._parse(line, number)
                alike.setdefault((_key(row.question), *(row.images or ())), []).append(row)
        self.rows = {key: _pooled(rows) for key, rows in alike.items()}
        if not self.rows:
            raise ConfigError(f"{path} holds no recordings.")
        samples = [sample for row in self.rows.values() for sample in row.samples]
        _infer_openers(samples)
        self.thinks = any(parse_turn(each.text, each.thought_opener or "").thought for each in samples)

    def find(self, prompt: Prompt) -> Row:
        """The row of the prompt's question. Failing that, paragraphs are dropped from its end, as an instruction is."""
        question, images = prompt.question, [image.digest for image in prompt.images]
        text = question.replace("\r\n", "\n") if images else _key(question)  # images may come with no question
        while (key := (text.strip(), *images)) not in self.rows:
            text, found, _ = text.rstrip().rpartition(STEP)
            if not found:
                shown = " with these images" if images else ""
                raise PromptError(f"{self._path} has no recording of the question {question!r:.80}{shown}")
        return self.rows[key]

    def _parse(self, line: bytes, number: int) -> Row:
        try:
            return Row.model_validate_json(line)
        except ValidationError as error:
            fault = error.errors()[0]
            field = ".".join(map(str, fault["loc"])) or "the row"
            reason = fault["msg"].removeprefix("Value error, ").replace("line 1 column", "column")
            raise ConfigError(f"{self._path}, line {number} is not a recording: {field}: {reason}.") from None


def _infer_openers(samples: list[Recording]) -> None:
    """Fill in the openers that a file does not give, so that a guess in a thought that is cut off casts no vote.

    A whole sample shows its opener by a closing tag without an opening one. An unfinished sample may end before that
    tag, so it takes the opener that most whole samples show.
    """
    whole = Counter[str]()
    unfinished = []
    for sample in samples:
        if sample.thought_opener is None:
            sample.thought_opener = _missing_opener(sample.text)
            if sample.finish_reason in (None, "end"):
                whole[sample.thought_opener] += 1
            elif not sample.thought_opener:
                unfinished.append(sample)
    for sample in unfinished:
        sample.thought_opener = max(whole, key=whole.__getitem__, default="")


def _missing_opener(text: str) -> str:
    if not any(each.closer in text for each in FORMATS):
        return ""
    parser = ReasoningParser()
    kind, tag = next((part for part in (*parser.push(text), *parser.flush()) if part.kind != "final"), ("", ""))
    return next((each.opener for each in FORMATS if each.closer == tag), "") if kind == "late closer" else ""


def _pooled(rows: list[Row]) -> Row:
    """Join the rows of one question. A run that was recorded twice, as after a resume, gives its samples once."""
    runs: list[Row] = []
    for row in rows:
        same = next((index for index, run in enumerate(runs) if _same_run(run, row)), None)
        if same is None:
            runs.append(row)
        else:
            runs[same] = _merged(runs[same], row)
    steps = next((run.steps for run in runs if run.steps), None)
    return rows[0].model_copy(update={"samples": [sample for run in runs for sample in run.samples], "steps": steps})


def _merged(first: Row, second: Row) -> Row:
    """The union of two recordings of one run. For example, one may have more samples and the other have scores."""
    samples = [*first.samples, *second.samples[len(first.samples) :]]
    finished = _finished(first)
    for index in _finished(second):
        known = first.samples[index].model_dump(include=set(_EXTRAS), exclude_none=True) if index in finished else {}
        samples[index] = second.samples[index].model_copy(update=known)
    return first.model_copy(update={"samples": samples, "steps": first.steps or second.steps})


def _same_run(one: Row, other: Row) -> bool:
    if one.seed is None or one.seed != other.seed:
        return False
    if any(mine.adapter != theirs.adapter for mine, theirs in zip(one.samples, other.samples, strict=False)):
        return False
    first, second = _finished(one), _finished(other)
    return all(first[index] == second[index] for index in first.keys() & second.keys())


def _finished(row: Row) -> dict[int, str]:
    return {index: each.text for index, each in enumerate(row.samples) if each.finish_reason not in ("pruned", "error")}


def _key(question: str) -> str:
    return question.replace("\r\n", "\n").strip()
