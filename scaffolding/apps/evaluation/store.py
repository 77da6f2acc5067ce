"""The `--out` folder. One process locks it, settings are replaced atomically, and results are appended by line."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from scaffolding.apps.evaluation.defaults import Defaults
from scaffolding.apps.evaluation.outcome import Outcome
from scaffolding.apps.evaluation.settings import VERSION, EvaluationSettings, continued, differences
from scaffolding.errors import ConfigError, ScaffoldingError

SETTINGS, RESULTS, REPORT, TABLE = "evaluation.json", "results.jsonl", "report.html", "results.csv"
_LOCK, _TEMPORARY = ".lock", ".draft"
_IGNORED_FILES = {_LOCK, _TEMPORARY, ".DS_Store", "lost+found"}


class ResultStore:
    """The settings and outcomes in a folder. Get one from `locked`, and call `open_with` before writing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings = self._read_settings()
        # This holds the latest outcome for each method key and question index.
        self.outcomes: dict[tuple[str, int], Outcome] = {}
        self._complete_bytes = 0  # This is the length of the results file without an incomplete last line.
        self._read_results()

    @property
    def controllers(self) -> list[str]:
        """The keys of the methods that have finished at least one question."""
        return list(dict.fromkeys(outcome.controller for outcome in self.outcomes.values() if not outcome.failed))

    def finished(self, controller: str, count: int) -> list[Outcome]:
        """Return the outcomes that did not fail, among the first `count` questions."""
        stored = (self.outcomes.get((controller, index)) for index in range(count))
        return [outcome for outcome in stored if outcome and not outcome.failed]

    def remaining(self, controller: str, count: int) -> tuple[list[int], list[int]]:
        """Return the indices that were never tried and those that failed, among the first `count` questions."""
        stored = [self.outcomes.get((controller, index)) for index in range(count)]
        untried = [index for index, outcome in enumerate(stored) if outcome is None]
        return untried, [outcome.index for outcome in stored if outcome and outcome.failed]

    def open_with(self, settings: EvaluationSettings, controllers: Iterable[str]) -> EvaluationSettings:
        """Prepare to store results of `controllers` under `settings`, or raise if stored results used other settings.

        Any settings are accepted until a question has finished, so a mistyped flag does not spoil a new folder. It
        returns the settings that now hold.
        """
        if self.settings and self.controllers:
            scored = any(outcome.usage.scores for outcome in self.outcomes.values() if not outcome.failed)
            adds_method = not set(controllers) <= set(self.controllers)
            if found := list(
                differences(self.settings, settings, self.controllers, adds_method=adds_method, scored=scored)
            ):
                raise ConfigError(
                    f"{self.path} holds results from other settings: {'; '.join(found)}. "
                    "Restore them to resume, or give another --out."
                )
            settings = continued(self.settings, settings)
        elif self.settings is None or settings != self.settings.model_copy(update={"defaults": settings.defaults}):
            self.outcomes, self._complete_bytes = {}, 0
        self._save(settings)
        with self._writing(RESULTS) as path, path.open("ab") as results:
            results.truncate(self._complete_bytes)
        return settings

    def add_defaults(self, defaults: Defaults) -> None:
        """Store the defaults of the roles that have none stored yet."""
        if self.settings and self.settings.defaults is not None:
            self._save(self.settings.model_copy(update={"defaults": defaults | self.settings.defaults}))

    def add(self, outcome: Outcome) -> None:
        """Append an outcome, which then survives a kill. After an error add no more: the last line may be partial."""
        with self._writing(RESULTS) as path, path.open("ab") as results:
            results.write(outcome.line())
        self.outcomes[outcome.controller, outcome.index] = outcome

    def write(self, name: str, content: bytes) -> None:
        """Replace a file atomically."""
        temporary = self.path / _TEMPORARY
        try:
            with self._writing(name) as path:
                temporary.write_bytes(content)
                temporary.replace(path)
        finally:
            with suppress(OSError):
                temporary.unlink()

    def _save(self, settings: EvaluationSettings) -> None:
        if settings != self.settings:
            self.write(SETTINGS, json.dumps(settings.model_dump(), indent=2).encode() + b"\n")
            self.settings = settings

    @contextmanager
    def _writing(self, name: str) -> Iterator[Path]:
        try:
            yield self.path / name
        except OSError as error:
            raise ScaffoldingError(
                f"Cannot write {self.path / name}: {error.strerror}. Once that is mended, the same command resumes."
            ) from None

    def _read_settings(self) -> EvaluationSettings | None:
        path = self.path / SETTINGS
        if not path.exists():
            return None
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored["version"]) == VERSION:
                return EvaluationSettings.model_validate(stored)
        except (ValueError, LookupError, TypeError, RecursionError):
            raise ConfigError(f"{path} is damaged, or is not from this program: give another --out.") from None
        raise ConfigError(f"{path} has format {version!r:.20}, and this release reads {VERSION}: upgrade Scaffolding.")

    def _read_results(self) -> None:
        path = self.path / RESULTS
        if not path.exists():
            return
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if not line.endswith(b"\n"):  # The process died while writing this line.
                    break
                self._complete_bytes += len(line)
                if line.strip():
                    try:
                        outcome = Outcome.from_line(line)
                    except (ValueError, RecursionError):
                        raise ConfigError(
                            f"Line {number} of {path} is damaged: delete that line, and its question runs again."
                        ) from None
                    self.outcomes[outcome.controller, outcome.index] = outcome


@contextmanager
def locked(path: Path) -> Iterator[ResultStore]:
    """Lock the folder at `path`, creating it if needed. The operating system releases the lock if the process dies."""
    lock = FileLock(path / _LOCK, timeout=0)
    try:
        try:
            path.mkdir(parents=True, exist_ok=True)
            names = {entry.name for entry in path.iterdir()} - _IGNORED_FILES
            if names and SETTINGS not in names:
                raise ConfigError(f"{path} holds other files, such as {min(names)}: give --out a new or empty folder.")
            lock.acquire()
            store = ResultStore(path)
        except Timeout:
            raise ConfigError(f"{path} is in use by another process: wait for it, or give another --out.") from None
        except FileExistsError:
            raise ConfigError(f"{path} is a file: give --out a folder.") from None
        except OSError as error:
            raise ConfigError(f"Cannot use {error.filename or path} for --out: {error.strerror}.") from None
        yield store
    finally:
        lock.release()
