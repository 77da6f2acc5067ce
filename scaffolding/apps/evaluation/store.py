"""The `--out` folder: one process at a time, settings written whole, results appended a line at a time."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from scaffolding.apps.evaluation.outcome import Outcome
from scaffolding.apps.evaluation.settings import VERSION, Settings, differences
from scaffolding.errors import ConfigError, ScaffoldingError

SETTINGS, RESULTS, REPORT, TABLE = "evaluation.json", "results.jsonl", "report.html", "results.csv"
_LOCK, _DRAFT = ".lock", ".draft"
_HARMLESS = {_LOCK, _DRAFT, ".DS_Store", "lost+found"}


class Folder:
    """Get one from `locked`. Nothing in it changes before `adopt` has accepted the settings."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings = self._read_settings()
        self.outcomes: dict[tuple[str, int], Outcome] = {}  # the latest, by controller and index
        self._intact = 0  # bytes of the results that are whole lines
        self._read_results()

    @property
    def controllers(self) -> list[str]:
        """The keys of those that have finished a question."""
        return list(dict.fromkeys(outcome.controller for outcome in self.outcomes.values() if not outcome.failed))

    def finished(self, controller: str, count: int) -> list[Outcome]:
        """The outcomes that stand, of the first `count` questions."""
        stored = (self.outcomes.get((controller, index)) for index in range(count))
        return [outcome for outcome in stored if outcome and not outcome.failed]

    def left(self, controller: str, count: int) -> tuple[list[int], list[int]]:
        """Of the first `count` questions, those that were never tried, and those that failed."""
        stored = [self.outcomes.get((controller, index)) for index in range(count)]
        untried = [index for index, outcome in enumerate(stored) if outcome is None]
        return untried, [outcome.index for outcome in stored if outcome and outcome.failed]

    def adopt(self, settings: Settings, controllers: Iterable[str]) -> None:
        """Go on with `controllers` under `settings`. Any will do until one finishes, so a typo spoils no folder."""
        if self.settings and self.controllers:
            scored = any(outcome.usage.scores for outcome in self.outcomes.values() if not outcome.failed)
            further = not set(controllers) <= set(self.controllers)
            if found := list(differences(self.settings, settings, self.controllers, further=further, scored=scored)):
                raise ConfigError(
                    f"{self.path} holds results from other settings: {'; '.join(found)}. "
                    "Restore them to resume, or give another --out."
                )
            settings = settings.model_copy(update={"files": self.settings.files | settings.files})
        elif settings != self.settings:
            self.outcomes, self._intact = {}, 0
        if settings != self.settings:
            self.write(SETTINGS, json.dumps(settings.model_dump(), indent=2).encode() + b"\n")
            self.settings = settings
        with self._writing(RESULTS) as path, path.open("ab") as results:
            results.truncate(self._intact)

    def add(self, outcome: Outcome) -> None:
        """Once this returns, the outcome survives the process. If it raises, add no more: the last line may be torn."""
        with self._writing(RESULTS) as path, path.open("ab") as results:
            results.write(outcome.line())
        self.outcomes[outcome.controller, outcome.index] = outcome

    def write(self, name: str, content: bytes) -> None:
        """Replace a file whole, or not at all."""
        draft = self.path / _DRAFT
        try:
            with self._writing(name) as path:
                draft.write_bytes(content)
                draft.replace(path)
        finally:
            with suppress(OSError):
                draft.unlink()

    @contextmanager
    def _writing(self, name: str) -> Iterator[Path]:
        try:
            yield self.path / name
        except OSError as error:
            raise ScaffoldingError(
                f"Cannot write {self.path / name}: {error.strerror}. Once that is mended, the same command resumes."
            ) from None

    def _read_settings(self) -> Settings | None:
        path = self.path / SETTINGS
        if not path.exists():
            return None
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored["version"]) == VERSION:
                return Settings.model_validate(stored)
        except (ValueError, LookupError, TypeError, RecursionError):
            raise ConfigError(f"{path} is damaged, or is not from this program: give another --out.") from None
        raise ConfigError(f"{path} has format {version!r:.20}, and this release reads {VERSION}: upgrade Scaffolding.")

    def _read_results(self) -> None:
        path = self.path / RESULTS
        if not path.exists():
            return
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if not line.endswith(b"\n"):  # the process died while writing it
                    break
                self._intact += len(line)
                if line.strip():
                    try:
                        outcome = Outcome.from_line(line)
                    except (ValueError, RecursionError):
                        raise ConfigError(
                            f"Line {number} of {path} is damaged: delete that line, and its question runs again."
                        ) from None
                    self.outcomes[outcome.controller, outcome.index] = outcome


@contextmanager
def locked(path: Path) -> Iterator[Folder]:
    """The folder at `path`, made if need be. The system frees the lock of a process that dies."""
    lock = FileLock(path / _LOCK, timeout=0)
    try:
        try:
            path.mkdir(parents=True, exist_ok=True)
            names = {entry.name for entry in path.iterdir()} - _HARMLESS
            if names and SETTINGS not in names:
                raise ConfigError(f"{path} holds other files, such as {min(names)}: give --out a new or empty folder.")
            lock.acquire()
            folder = Folder(path)
        except Timeout:
            raise ConfigError(f"{path} is in use by another process: wait for it, or give another --out.") from None
        except FileExistsError:
            raise ConfigError(f"{path} is a file: give --out a folder.") from None
        except OSError as error:
            raise ConfigError(f"Cannot use {error.filename or path} for --out: {error.strerror}.") from None
        yield folder
    finally:
        lock.release()
