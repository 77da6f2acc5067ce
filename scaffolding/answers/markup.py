"""Removing the Markdown and LaTeX that change how an answer looks and not what it says."""

import re

from scaffolding.answers.statements import closing_brace

_FONT = re.compile(r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:bf|it|rm|sf)|mbox|boldsymbol|emph|boxed)\s*+\{")
_DELIMITER = re.compile(r"\\?\$|(?<!\\)\\[][()]")
# Asterisks with an operand on both sides are a product or a power, as in 2**3.
_EMPHASIS = re.compile(r"(?<![\w)}*])\*++(?=\S)|(?<=[^\s*])\*++(?![\w(\\{-])|`|(?<![\w})])_++(?=\w)|_++(?![\w{\\(])")


def without_fonts(text: str) -> str:
    r"""Unwrap `\text{...}` and its relatives. A space takes their place, so `5\text{m}` is not read as `5m`."""
    while (font := _FONT.search(text)) and (close := closing_brace(text, font.end() - 1, len(text))) is not None:
        text = f"{text[: font.start()]} {text[font.end() : close]}{text[close + 1 :]}"
    return text.strip()


def without_delimiters(text: str) -> str:
    """Drop math delimiters, and with them dollar signs."""
    return _DELIMITER.sub("", text).strip()


def without_emphasis(text: str) -> str:
    return _EMPHASIS.sub("", text).strip()


def plain(text: str) -> str:
    return without_fonts(without_delimiters(without_emphasis(text)))
