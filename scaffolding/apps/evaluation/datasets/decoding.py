"""Decodes a question file's bytes into text with LF line endings."""

import re
from itertools import islice

import chardet

from scaffolding.apps.evaluation.datasets.table import QuestionFileError
from scaffolding.errors import ConfigError

MAX_LINES = 5_000_000

# The candidates for detection. Each further one-byte encoding makes chardet worse on files with few accents: with
# KOI8-R among them, it takes a lone Windows-1252 multiplication sign for a Cyrillic letter.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1252", "mac-roman"),  # Excel's CSV in Western languages, on Windows and on a Mac
    *("cp1251", "cp1253", "cp1255", "cp1256", "cp874"),  # Cyrillic, Greek, Hebrew, Arabic and Thai on Windows
    *("cp932", "gb18030", "big5hkscs", "cp949"),  # Japanese, simplified and traditional Chinese, and Korean
)
_NON_ASCII_WORD = re.compile(r"[A-Za-z]{0,12}[^\x00-\x7f](?:[A-Za-z]|[^\x00-\x7f]){0,12}")


def decode(data: bytes, encoding: str | None = None) -> tuple[str, str]:
    """Return the text and its encoding. Without `encoding`, chardet detects it."""
    mime_type = None
    if encoding is None:
        # By default chardet reads only the first 200 kB, and would call a file ASCII whose first accent comes later.
        found = chardet.detect(
            data, max_bytes=len(data) or 1, include_encodings=_ENCODINGS, no_match_encoding=None, compat_names=False
        )
        # It names no encoding for data that looks binary, which valid UTF-8 can: a header may begin with "ID3".
        encoding, mime_type = found["encoding"] or "utf-8", found["mime_type"]
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if mime_type and not mime_type.startswith("text/"):
            raise QuestionFileError(
                f"it is not text in a known encoding, and looks like {mime_type}. Save a workbook or another format "
                "as CSV, TSV, JSON, JSONL or Parquet, plain or gzipped. If it is text, give --encoding."
            ) from None
        reason = (
            f"the byte 0x{data[error.start]:02x} is not valid {encoding}. Give the right --encoding, or fix the line."
        )
        raise QuestionFileError(reason, data[: error.start].decode(encoding, "replace").count("\n") + 1) from None
    except (LookupError, ValueError):
        raise ConfigError(
            f"--encoding {encoding!r:.60} is not an encoding of text files. Give a name such as utf-8 or cp1252."
        ) from None
    return _normalized(text), encoding


def non_ascii_words(text: str) -> list[str]:
    """Return up to five words with non-ASCII characters, by which a user can tell whether the encoding was right."""
    matches = () if text.isascii() else islice(_NON_ASCII_WORD.finditer(text), 1000)
    return list(dict.fromkeys(match[0] for match in matches))[:5]


def _normalized(text: str) -> str:
    text = text.rstrip("\x1a")  # MS-DOS programs end a file with Ctrl-Z.
    if (at := text.find("\0")) >= 0:
        raise QuestionFileError(
            "it holds a NUL byte, so it is damaged, is not text, or needs another --encoding. "
            "Save it as CSV, TSV, JSON, JSONL or Parquet.",
            text.count("\n", 0, at) + 1,
        )
    if max(text.count("\n"), text.count("\r")) > MAX_LINES:
        raise QuestionFileError(f"it has more than the limit of {MAX_LINES:,} lines. Split it.")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n")  # Concatenated files each keep their byte order mark.
