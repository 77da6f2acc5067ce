"""Reads a data file into memory, decompressing gzip and enforcing a size limit."""

import gzip
import io
import zlib
from pathlib import Path

from scaffolding.errors import ConfigError

MAX_BYTES = 512 * 2**20  # The limit applies after decompression.


def read_bytes(path: Path) -> bytes:
    """Gzip is detected by its magic bytes, since a browser may decompress a download and keep the `.gz` name."""
    try:
        with path.open("rb") as file:
            check_size(path, path.stat().st_size)
            data = file.read(None if path.is_file() else MAX_BYTES + 1)  # A pipe's size is not known in advance.
        check_size(path, len(data))
        if not data.startswith(b"\x1f\x8b"):
            return data
        with gzip.open(io.BytesIO(data)) as unpacked:
            # Seeking discards what it decompresses, so a decompression bomb is refused without using memory.
            check_size(path, size := unpacked.seek(MAX_BYTES + 1))
            unpacked.seek(0)
            return unpacked.read(size)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ConfigError(f"{path} is a damaged or incomplete gzip file ({error}): fetch or save it again.") from None
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None


def check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise ConfigError(f"{path} holds more than the limit of {MAX_BYTES // 2**20} MiB once unpacked: split it.")
