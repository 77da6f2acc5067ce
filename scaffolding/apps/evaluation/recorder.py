"""`--record` across resumptions: one row for each question, however often the process dies."""

from contextlib import suppress
from pathlib import Path

from scaffolding.apps.evaluation.datasets import Question
from scaffolding.apps.recording import Recorder, row_of
from scaffolding.runtime.result import Result
from scaffolding.workers.common.files import read_bytes
from scaffolding.workers.replay.format import Holding, Row


class Tape:
    """Add a run before its outcome is stored. A kill between the two then repeats the run, but not its row."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._recorder = Recorder(path)
        self._held: dict[tuple[str | None, int | None], set[Holding]] = {}  # by id and seed
        for line in read_bytes(path).split(b"\n") if path.is_file() else ():
            with suppress(ValueError):  # a torn last row, which the recorder replaces
                row = Row.model_validate_json(line)
                self._held.setdefault((row.id, row.seed), set()).update(row.holdings())

    def holds(self, question: Question, seed: int) -> bool:
        return (question.id, seed) in self._held

    def add(self, question: Question, result: Result) -> None:
        run = (question.text, question.gold, question.id, result)
        held = self._held.get((question.id, result.seed))
        if held is None or not row_of(*run).holdings() <= held:
            self._recorder.add(*run)
