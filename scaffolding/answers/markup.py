"""Strips the Markdown, HTML and LaTeX formatting that changes how an answer looks but not what it says."""

import re

from scaffolding.answers.statements import closing_brace

_FONT = re.compile(
    r"""\\(?: text(?:bf|it|rm|sf|tt|normal)? | math(?:bf|it|rm|sf) | mbox | boldsymbol | bm | emph | boxed | underline
            | (?:textcolor|colorbox|color)\{\w++\} )\s*+\{
      | (?<![\w}^])\{(?:\\(?:bf|it|rm)(?![A-Za-z])|\\color\{\w++\})""",
    re.VERBOSE,
)
_INVISIBLE = re.compile(r"\\(?:[hv]?phantom|hspace|color)\{[^{}]*+\}|\\(?:bf|it|rm)(?![A-Za-z])")
_DELIMITER = re.compile(r"\\?\$|(?<!\\)\\[][()]|\\(?:begin|end)\{(?:equation|displaymath|align(?:ed)?)\*?\}|&(?==)")
_HTML = re.compile(r"</?(?:b|i|u|em|strong|code|mark)>")
# Asterisks with an operand on both sides are a product or a power, as in 2**3.
_EMPHASIS = re.compile(r"(?<![\w)}*])\*++(?=\S)|(?<=[^\s*])\*++(?![\w(\\{-])|`|(?<![\w})])_++(?=\w)|_++(?![\w{\\(])")


def without_fonts(text: str) -> str:
    r"""Unwrap `\text{...}` and its relatives. A space takes their place, so `5\text{m}` is not read as `5m`."""
    while font := _FONT.search(text):
        opening = font.start() if font[0].startswith("{") else font.end() - 1
        if (close := closing_brace(text, opening, len(text))) is None:
            break
        text = f"{text[: font.start()]} {text[font.end() : close]}{text[close + 1 :]}"
    return _INVISIBLE.sub("", text).strip()


def without_delimiters(text: str) -> str:
    """Remove math delimiters. This also removes dollar signs that stand for currency."""
    return _DELIMITER.sub("", text).strip()


def without_emphasis(text: str) -> str:
    return _EMPHASIS.sub("", _HTML.sub("", text)).strip()


def plain(text: str) -> str:
    """Remove all formatting: emphasis, math delimiters and fonts."""
    return without_fonts(without_delimiters(without_emphasis(text)))
