"""A data file's bytes, gzipped or not, within a size limit."""

import gzip
import io
import zlib
from pathlib import Path

from scaffolding.errors import ConfigError

MAX_BYTES = 512 * 2**20  # once unpacked


def read_bytes(path: Path) -> bytes:
    """Gzip is told by its first bytes, since a browser may unpack a download and keep its name."""
    try:
        with path.open("rb") as file:
            check_size(path, path.stat().st_size)
            data = file.read(None if path.is_file() else MAX_BYTES + 1)  # a pipe has no size beforehand
        check_size(path, len(data))
        if not data.startswith(b"\x1f\x8b"):
            return data
        with gzip.open(io.BytesIO(data)) as unpacked:
            check_size(path, size := unpacked.seek(MAX_BYTES + 1))  # keeps nothing, so a bomb takes no memory
            unpacked.seek(0)
            return unpacked.read(size)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ConfigError(f"{path} is a damaged or incomplete gzip file ({error}): fetch or save it again.") from None
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None


def check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise ConfigError(f"{path} holds more than the limit of {MAX_BYTES // 2**20} MiB once unpacked: split it.")
