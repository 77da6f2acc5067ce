"""Finds the lines of a recording, plain or gzipped, and reads any of them again without holding the file.

We write each row as one line, and in a gzipped file as one gzip member. Such a file may have any size, and a last row
that a kill tore is left out. Other files are held to `MAX_BYTES`, as is every line.
"""

import codecs
import os
import tempfile
import threading
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from pydantic_core import from_json

from scaffolding.errors import ConfigError
from scaffolding.workers.common import files
from scaffolding.workers.replay.format import VERSION

_ROW_STARTS = tuple(f'{{"version":{VERSION},"{field}":"'.encode() for field in ("id", "question"))
_HEAD_BYTES = max(map(len, _ROW_STARTS))
_GZIP = b"\x1f\x8b"
_GZIP_WBITS = 31
_BLOCK_BYTES = 2**20
_PACKED_BLOCK_BYTES = 2**14
_TEXT_RATIO = 20  # A recording that someone gzipped whole may unpack to this many times its size. A bomb gives 1,000.


class Place(NamedTuple):
    """Where a line is."""

    file: IO[bytes]  # the recording, or a temporary file with its unpacked content
    offset: int
    size: int
    packed: bool
    checksum: int


class _Member(NamedTuple):
    end: int | None  # None if the file ends inside it
    size: int  # unpacked
    head: bytes
    is_row: bool  # It is one line of ours, or if it has no end, the start of one.


class RowFile:
    """An open recording. It stays readable if it is renamed, deleted or added to."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.end = 0  # where the last whole line that `lines` has passed ends
        self.lacks_newline = False  # An editor may have stripped it from the last line.
        self._lock = threading.Lock()
        try:
            self._file = self._owned(path.open("rb", buffering=0))
            if not self._file.seekable():
                pipe, self._file = self._file, self._temporary()
                while block := pipe.read(_BLOCK_BYTES):
                    self._file.write(block)
                    files.check_size(path, self._file.tell())
        except OSError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None

    @property
    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    @property
    def is_gzipped(self) -> bool:
        return self._read(self._file, 0, 2) in (_GZIP, _GZIP[:1])

    @property
    def is_ours(self) -> bool:
        """Whether it begins as our recordings do, as far as it goes."""
        head = self._read(self._file, 0, _PACKED_BLOCK_BYTES)
        try:
            return _begins_a_row(zlib.decompressobj(_GZIP_WBITS).decompress(head, 64) if self.is_gzipped else head)
        except zlib.error:
            return False

    def is_at(self, path: Path) -> bool:
        """Whether `path` is still this file, with all that has been read of it."""
        return os.path.samestat(path.stat(), os.fstat(self._file.fileno())) and self.size >= self.end

    def lines(self) -> Iterator[tuple[Place, bytes]]:
        """Yield the lines that earlier calls have not."""
        try:
            if not (ours := self.is_ours):
                files.check_size(self.path, self.size)
            if self.is_gzipped:
                yield from self._packed_lines(ours)
                return
            for place, line in self._plain_lines(self._file, self.end):
                if ours and _is_torn(line):
                    return
                self.end, self.lacks_newline = place.offset + place.size, not line.endswith(b"\n")
                yield place, line
        except (zlib.error, EOFError) as error:
            raise ConfigError(
                f"{self.path} is a damaged or incomplete gzip file ({error}): fetch or save it again."
            ) from None
        except OSError as error:
            raise ConfigError(f"Cannot read {self.path}: {error.strerror}.") from None

    def line_at(self, place: Place) -> bytes:
        try:
            data = self._read(place.file, place.offset, place.size)
        except OSError as error:
            raise ConfigError(f"Cannot read {self.path}: {error.strerror}.") from None
        if zlib.crc32(data) != place.checksum:
            raise ConfigError(f"{self.path} was overwritten while it was in use: run this again.")
        return zlib.decompress(data, _GZIP_WBITS) if place.packed else data

    def _plain_lines(self, file: IO[bytes], start: int) -> Iterator[tuple[Place, bytes]]:
        """A line that spans blocks is measured before it is read, so that an endless one takes no memory."""
        offset = start
        while block := self._read(file, offset, _BLOCK_BYTES):
            end = -1
            while (end := block.find(b"\n", end + 1)) >= 0:
                size = self._checked(offset + end + 1 - start)
                line = block[start - offset : end + 1] if start >= offset else self._read(file, start, size)
                yield Place(file, start, size, False, zlib.crc32(line)), line
                start += size
            offset += len(block)
            self._checked(offset - start)
        if line := self._read(file, start, offset - start):
            yield Place(file, start, len(line), False, zlib.crc32(line)), line

    def _packed_lines(self, ours: bool) -> Iterator[tuple[Place, bytes]]:
        """Members that are not single rows are unpacked into a temporary file, since gzip cannot seek."""
        unpacked: IO[bytes] | None = None
        written = scanned = 0
        room = max(files.MAX_BYTES, _TEXT_RATIO * self.size) if ours else files.MAX_BYTES
        while self._read(self._file, self.end, _PACKED_BLOCK_BYTES).strip(b"\0"):  # gzip allows zeros at the end.
            start, member = self.end, self._measure(self.end, room - written)
            is_row = ours and member.is_row and not self.lacks_newline
            if member.end is None:
                if ours and member.is_row:
                    break
                raise EOFError("it ends early")
            if is_row:
                if unpacked:
                    yield from self._plain_lines(unpacked, scanned)
                    scanned = written
                data = self._read(self._file, start, member.end - start)
                self.end = member.end
                yield Place(self._file, start, len(data), True, zlib.crc32(data)), zlib.decompress(data, _GZIP_WBITS)
                continue
            self._check_room(member.size, room - written)
            unpacked = unpacked or self._temporary()
            for block, _ in self._inflated(start):
                with self._lock:
                    unpacked.seek(written)
                    written += unpacked.write(block)
                self.lacks_newline = not block.endswith(b"\n") if block else self.lacks_newline
            self.end = member.end
        if unpacked:
            yield from self._plain_lines(unpacked, scanned)

    def _measure(self, start: int, room: int) -> _Member:
        size, head, end, first_newline = 0, b"", None, None
        for block, end in self._inflated(start):  # noqa: B007
            head += block[: _HEAD_BYTES + 1 - len(head)]
            if first_newline is None and (at := block.find(b"\n", size == 0)) >= 0:
                first_newline = size + at
            size += len(block)
            self._check_room(size, max(room, files.MAX_BYTES))
        if end is None:  # A row that follows a stripped newline begins with one.
            return _Member(end, size, head, _begins_a_row(head.lstrip(b"\n")) and first_newline in (None, size - 1))
        is_row = head.startswith(_ROW_STARTS) and first_newline == size - 1
        return _Member(end, self._checked(size) if is_row else size, head, is_row)

    def _inflated(self, offset: int) -> Iterator[tuple[bytes, int | None]]:
        """Yield the member at `offset` in blocks. With the last comes its end, unless the file ends first."""
        inflater = zlib.decompressobj(_GZIP_WBITS)
        while not inflater.eof:
            if not (data := inflater.unconsumed_tail):
                offset += len(data := self._read(self._file, offset, _PACKED_BLOCK_BYTES))
            if not ((block := inflater.decompress(data, _BLOCK_BYTES)) or data or inflater.eof):
                return
            yield block, offset - len(inflater.unused_data) if inflater.eof else None

    def _check_room(self, size: int, room: int) -> None:
        if size > room:
            raise ConfigError(
                f"{self.path} holds more than the limit of {files.MAX_BYTES // 2**20} MiB once unpacked: split it, or "
                "unpack it if it is a recording of ours."
            )

    def _checked(self, size: int) -> int:
        if size > files.MAX_BYTES:
            raise ConfigError(f"{self.path} has a line of more than the limit of {files.MAX_BYTES // 2**20} MiB.")
        return size

    def _read(self, file: IO[bytes], offset: int, size: int) -> bytes:
        with self._lock:
            file.seek(offset)
            return file.read(size)

    def _temporary(self) -> IO[bytes]:
        return self._owned(tempfile.TemporaryFile(buffering=0))

    def _owned(self, file: IO[bytes]) -> IO[bytes]:
        weakref.finalize(self, file.close)
        return file


def content_of(line: bytes) -> bytes:
    return line.removeprefix(codecs.BOM_UTF8).strip()


def _begins_a_row(data: bytes) -> bool:
    return any(start.startswith(data[: len(start)]) for start in _ROW_STARTS)


def _is_torn(line: bytes) -> bool:
    if line.endswith(b"\n") or not _begins_a_row(line):
        return False
    try:
        from_json(line)
    except ValueError:
        return True
    return False
