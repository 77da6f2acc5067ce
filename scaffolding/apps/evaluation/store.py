"""The `--out` folder. One process locks it, settings are replaced atomically, and results are appended by line."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from scaffolding.apps.evaluation.defaults import Defaults
from scaffolding.apps.evaluation.outcome import Cost, Outcome
from scaffolding.apps.evaluation.settings import VERSION, EvaluationSettings, changed_models, continued, differences
from scaffolding.apps.model_identities import Identities
from scaffolding.errors import ConfigError, ScaffoldingError

SETTINGS, RESULTS, REPORT, TABLE = "evaluation.json", "results.jsonl", "report.html", "results.csv"
_LOCK, _TEMPORARY, _RUNNING = ".lock", ".draft", ".running"
_LEARNED = {"defaults", "models", "interrupted"}  # These settings come from running, and not from the command.
_IGNORED_FILES = {_LOCK, _TEMPORARY, _RUNNING, ".DS_Store", "lost+found"}


class ResultStore:
    """The settings and outcomes in a folder. Get one from `locked`, and call `open_with` before writing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings = self._read_settings()
        # This holds the latest outcome for each method key and question index, in brief. `whole` reads the rest.
        self.outcomes: dict[tuple[str, int], Outcome] = {}
        self._offsets: dict[tuple[str, int], int] = {}  # These say where the lines of `outcomes` begin.
        self._complete_bytes = 0  # This is the length of the results file without an incomplete last line.
        self._read_results()

    @property
    def controllers(self) -> list[str]:
        """The keys of the methods that have finished at least one question."""
        return list(dict.fromkeys(outcome.controller for outcome in self.outcomes.values() if not outcome.failed))

    @property
    def _scored(self) -> bool:
        return any(outcome.usage.scores for outcome in self.outcomes.values() if not outcome.failed)

    def whole(self, brief: Outcome) -> Outcome:
        """Return one of `outcomes` with its texts."""
        with (self.path / RESULTS).open("rb") as lines:
            lines.seek(self._offsets[brief.controller, brief.index])
            return Outcome.from_line(lines.readline()).model_copy(update={"earlier": brief.earlier})

    def finished(self, controller: str, count: int) -> list[Outcome]:
        """Return the outcomes that did not fail, among the first `count` questions."""
        stored = (self.outcomes.get((controller, index)) for index in range(count))
        return [outcome for outcome in stored if outcome and not outcome.failed]

    def remaining(self, controller: str, count: int) -> tuple[list[int], list[Outcome]]:
        """Return the indices that were never tried and the failed outcomes, among the first `count` questions."""
        stored = [self.outcomes.get((controller, index)) for index in range(count)]
        untried = [index for index, outcome in enumerate(stored) if outcome is None]
        return untried, [outcome for outcome in stored if outcome and outcome.failed]

    def open_with(
        self, settings: EvaluationSettings, controllers: Iterable[str], folders: Identities
    ) -> EvaluationSettings:
        """Prepare to store results of `controllers` under `settings`, or raise if stored results used other settings.

        Any settings are accepted until a question has finished, so a mistyped flag does not spoil a new folder. It
        returns the settings that now hold.
        """
        if self.settings and self.controllers:
            adds_method = not set(controllers) <= set(self.controllers)
            self._refuse(
                differences(
                    self.settings,
                    settings,
                    self.controllers,
                    adds_method=adds_method,
                    scored=self._scored,
                    folders=folders,
                )
            )
            settings = continued(self.settings, settings)
        elif self.settings and settings.model_dump(exclude=_LEARNED) == self.settings.model_dump(exclude=_LEARNED):
            settings = settings.model_copy(update={"interrupted": self.settings.interrupted})
        else:
            self.outcomes, self._complete_bytes = {}, 0
            self._remove(_RUNNING)
        # The results are cut first, so that a kill cannot leave them under settings that are not theirs.
        if (self.path / RESULTS).exists():
            with self._writing(RESULTS) as path:
                os.truncate(path, self._complete_bytes)
        if (running := self.path / _RUNNING).exists():
            killed = running.read_text("utf-8", "replace")
            settings = settings.model_copy(update={"interrupted": tuple(sorted({*settings.interrupted, killed}))})
        self._save(settings)
        self._remove(_RUNNING)
        with self._writing(RESULTS) as path:
            path.touch()
        return settings

    def use_models(self, models: Identities) -> None:
        """Store the identities of the started models, or raise if finished results came from others."""
        assert self.settings
        known = dict(self.settings.models)
        self._refuse(changed_models(self.settings, models, scored=self._scored))
        if not self._scored:
            known.pop("reward", None)
        known |= {role: known.get(role, {}) | identity for role, identity in models.items() if identity}
        self._save(self.settings.model_copy(update={"models": known}))

    @contextmanager
    def running(self, controller: str) -> Iterator[None]:
        """Mark a method as running. A mark that is left behind says that some cost was never stored."""
        self.write(_RUNNING, [controller.encode(errors="replace")])
        yield
        self._remove(_RUNNING)

    def add_defaults(self, defaults: Defaults) -> None:
        """Store the defaults of the roles that have none stored yet."""
        if self.settings and self.settings.defaults is not None:
            self._save(self.settings.model_copy(update={"defaults": defaults | self.settings.defaults}))

    def add(self, outcome: Outcome) -> None:
        """Append an outcome, which then survives a kill. After an error add no more: the last line may be partial."""
        with self._writing(RESULTS) as path, path.open("ab") as results:
            results.write(line := outcome.line())
        self._index(outcome, len(line))

    def write(self, name: str, content: Iterable[bytes]) -> None:
        """Replace a file atomically."""
        temporary = self.path / _TEMPORARY
        try:
            with self._writing(name) as path:
                with temporary.open("wb") as file:
                    file.writelines(content)
                temporary.replace(path)
        finally:
            with suppress(OSError):
                temporary.unlink()

    def _index(self, outcome: Outcome, size: int) -> None:
        key = outcome.controller, outcome.index
        earlier = self.outcomes[key].cost_of_failures if key in self.outcomes else Cost()
        self.outcomes[key] = outcome.brief().model_copy(update={"earlier": earlier})
        self._offsets[key] = self._complete_bytes
        self._complete_bytes += size

    def _refuse(self, found: Iterable[str]) -> None:
        if listed := "; ".join(found):
            raise ConfigError(
                f"{self.path} holds results from other settings: {listed}. "
                "Restore them to resume, or give another --out."
            )

    def _remove(self, name: str) -> None:
        with self._writing(name) as path:
            path.unlink(missing_ok=True)

    def _save(self, settings: EvaluationSettings) -> None:
        if settings != self.settings:
            self.write(SETTINGS, [json.dumps(settings.model_dump(), indent=2).encode() + b"\n"])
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
                if not line.strip():
                    self._complete_bytes += len(line)
                    continue
                try:
                    self._index(Outcome.from_line(line), len(line))
                except (ValueError, RecursionError):
                    raise ConfigError(
                        f"Line {number} of {path} is damaged: delete that line, and its question runs again."
                    ) from None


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
