"""Identifies a local model by the content of its files. A large file is read once, and its digest is then cached."""

import hashlib
import logging
import os
import re
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from scaffolding.workers.common import hub
from scaffolding.workers.common.identity import Identity

log = logging.getLogger("scaffolding.memory")

_TOKENIZER = ("*token*.json", "chat_template.*", "vocab.*", "merges.txt", "*.model", "*processor_config.json")
_CACHED_BYTES = 2**24  # A smaller file takes about 10 ms to hash.
_ANNOUNCED_BYTES = 2**32
_CHUNK_BYTES = 2**26  # Chunks are hashed in parallel, so that one huge file is as quick as many shards.
_SETTLED_SECONDS = 2.0  # File times are coarse, so a file this new could change again without showing it.


class ModelFiles:
    """The files of a model, as they were when it was loaded. Only `identity` reads them."""

    def __init__(self, folder: Path) -> None:
        try:
            weights = hub.shards(folder, hub.weight_names(folder))
        except (OSError, ValueError, LookupError):  # TensorRT-LLM has other names, and a loader reports a bad index.
            weights = [*folder.glob("*.safetensors"), *folder.glob("*.engine")]
        self._parts = {
            "weights": _files(weights),
            "config": _files([folder / "config.json"]),
            "tokenizer": _files(path for pattern in _TOKENIZER for path in folder.glob(pattern)),
        }

    def set_adapter(self, name: str, folder: Path) -> None:
        self._parts[f"adapter {name}"] = _files(folder / file for file in (hub.ADAPTER_CONFIG, *hub.ADAPTER_WEIGHTS))

    def identity(self) -> Identity:
        """A digest of each part, which does not depend on where the files are or on their times. This blocks."""
        parts = {part: files for part, files in self._parts.items() if files}
        unread = sum(file.size for files in parts.values() for file in files if not file.digest)
        if unread > _ANNOUNCED_BYTES:
            log.info("Hashing %.0f GB of weights to identify the model. Later starts skip this.", unread / 1e9)
        return {part: "sha256:" + _sha256("".join(file.hash() for file in files)) for part, files in parts.items()}


class _File:
    def __init__(self, path: Path) -> None:
        self._path, self._status = path, path.stat()
        self.size = self._status.st_size
        self._digest: str | None = None

    @property
    def digest(self) -> str | None:
        """The digest of the content, if it is known without reading the file."""
        if self._digest is None and self.size >= _CACHED_BYTES:
            with suppress(OSError, ValueError, RuntimeError):
                stored = self._cache_entry().read_text()
                self._digest = stored if re.fullmatch("[0-9a-f]{64}", stored) else None
        return self._digest

    def hash(self) -> str:
        if digest := self.digest:
            return digest
        settled = time.time() - self._status.st_ctime > _SETTLED_SECONDS
        with suppress(OSError), ThreadPoolExecutor() as threads:
            if self._is_unchanged():
                digest = _sha256("".join(threads.map(self._chunk_digest, range(0, self.size, _CHUNK_BYTES))))
                self._digest = digest if self._is_unchanged() else None
        if self._digest is None:  # What was loaded is gone, so it must not pass for what is there now.
            return _stamp(self._status)
        if settled and self.size >= _CACHED_BYTES:
            with suppress(OSError, RuntimeError):
                self._cache_entry().parent.mkdir(parents=True, exist_ok=True)
                self._cache_entry().write_text(self._digest)
        return self._digest

    def _is_unchanged(self) -> bool:
        return _stamp(self._path.stat()) == _stamp(self._status)

    def _chunk_digest(self, start: int) -> str:
        digest = hashlib.sha256()
        with self._path.open("rb") as file:
            file.seek(start)
            while (left := start + _CHUNK_BYTES - file.tell()) and (block := file.read(min(left, 2**20))):
                digest.update(block)
        return digest.hexdigest()

    def _cache_entry(self) -> Path:
        base = Path(os.environ.get("XDG_CACHE_HOME", ""))
        return (base if base.is_absolute() else Path.home() / ".cache") / "scaffolding/digests" / _stamp(self._status)


def _files(paths: Iterable[Path]) -> list[_File]:
    return [_File(path) for path in sorted(set(paths)) if path.is_file()]


def _stamp(status: os.stat_result) -> str:
    """Every write changes this. A copying tool can restore the time of modification, but not `st_ctime`."""
    return _sha256(f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
