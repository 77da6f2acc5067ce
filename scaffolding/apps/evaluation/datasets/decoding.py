"""A file's bytes as text with plain newlines."""

import codecs
import re

from scaffolding.apps.evaluation.datasets.table import BadFile

MAX_LINES = 5_000_000

_MARKS = (  # UTF-32's mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_WESTERN = ("cp1252", "mac_roman", "cp850")  # what Excel writes for Windows, Macintosh and MS-DOS, likeliest first
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"%PDF-": "a PDF",
    b"\x28\xb5\x2f\xfd": "packed with zstd",
    b"\xfd7zXZ": "packed with xz",
    b"BZh91AY": "packed with bzip2",
    b"\x1f\x8b": "gzipped twice",
}
# Western text has few characters outside ASCII in a row. Another script read as Western has little else.
_OTHER_SCRIPT = re.compile(r"[^\x00-\x7f]{4}|(?:[^\x00-\x7f][@-~]){5}")
_UNUSUAL = re.compile(r"[^\x00-\x7fà-ÿßÄÖÜÉÀÇÑœ‘’“”–—…€£¥¢°×±²³¼½¾µ·«»¿¡§\xa0]")
_MISPLACED = re.compile(r"[a-z][À-ÖØ-Þ]|[A-Za-z][‘“”„€£¥¢¼½¾§¿¡«»][a-z]")


def decode(data: bytes) -> str:
    for signature, name in _OTHER_FORMATS.items():
        if data.startswith(signature):
            raise BadFile(f"it is {name}. Save it as CSV, TSV, JSON, JSONL or Parquet, plain or gzipped.")
    stated = next((name for mark, name in _MARKS if data.startswith(mark)), None) or _unmarked_utf16(data)
    try:
        text = data.decode(stated or "utf-8")
    except UnicodeDecodeError as error:
        if stated or not (text := _western(data)):
            line = data[: error.start].decode(stated or "utf-8", "replace").count("\n") + 1
            raise BadFile("its encoding cannot be told, or is mixed. Save the file as UTF-8.", line) from None
    text = text.rstrip("\x1a")  # MS-DOS ends a file with Ctrl-Z
    if (at := text.find("\0")) >= 0:
        reason = "it holds a NUL byte, so it is damaged or is not text. Save it as CSV, TSV, JSON, JSONL or Parquet."
        raise BadFile(reason, text.count("\n", 0, at) + 1)
    if max(text.count("\n"), text.count("\r")) > MAX_LINES:
        raise BadFile(f"it has more than the limit of {MAX_LINES:,} lines. Split it.")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n")  # files that were joined keep their marks


def _unmarked_utf16(data: bytes) -> str | None:
    """A header is mostly ASCII, so every other byte of it is zero."""
    even, odd = data[:64:2].count(0), data[1:64:2].count(0)
    if max(even, odd) * 4 < len(data[:64]) or even == odd:
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


def _western(data: bytes) -> str:
    """The likeliest reading in a one-byte Western encoding. Empty if the file looks like anything else."""
    as_utf8 = data.decode("utf-8", "replace")
    damaged = as_utf8.count("\ufffd")
    if len(as_utf8) - len(as_utf8.encode("ascii", "ignore")) - damaged >= damaged:  # much of it is UTF-8
        return ""
    readings = (data.decode(encoding, "replace") for encoding in _WESTERN)
    text = min(readings, key=lambda text: len(_UNUSUAL.findall(text)) + len(_MISPLACED.findall(text)))
    return "" if "\ufffd" in text or _OTHER_SCRIPT.search(text) else text
