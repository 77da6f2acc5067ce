"""`--record` for an evaluation: writes one row for each question, however often the process is killed and resumed."""

from contextlib import suppress
from pathlib import Path

from scaffolding.apps.evaluation.datasets import Question
from scaffolding.apps.recording import Recorder, row_of
from scaffolding.runtime.result import Result
from scaffolding.workers.common.files import read_bytes
from scaffolding.workers.replay.format import Holding, Row


class ResumableRecorder:
    """A `Recorder` that skips a run whose samples the file already holds.

    Record a run before storing its outcome. A kill between the two then repeats the run, but not its row.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._recorder = Recorder(path)
        self._recorded: dict[tuple[str | None, int | None], set[Holding]] = {}  # The key is the question's id and seed.
        for line in read_bytes(path).split(b"\n") if path.is_file() else ():
            with suppress(ValueError):  # The last row may be incomplete, and `Recorder` will replace it.
                row = Row.model_validate_json(line)
                self._recorded.setdefault((row.id, row.seed), set()).update(row.holdings())

    def holds(self, question: Question, seed: int) -> bool:
        return (question.id, seed) in self._recorded

    def add(self, question: Question, result: Result) -> None:
        run = (question.text, question.gold, question.id, result)
        held = self._recorded.get((question.id, result.seed))
        if held is None or not row_of(*run).holdings() <= held:
            self._recorder.add(*run)
