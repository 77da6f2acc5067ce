"""The link from a candidate back to the generation that wrote it, from which a trace draws the search tree."""

from dataclasses import dataclass, field


@dataclass(slots=True, unsafe_hash=True)
class Origin:
    """Provenance is no part of a value, so all origins compare equal. Nothing changes one once it is made."""

    span: object = field(default=None, compare=False)  # the generation's `Span`, or None if it is unknown
    span_id: int = field(default=-1, compare=False)
    text: str = field(default="", compare=False)  # the whole turn, as that generation left it
    start: int = field(default=0, compare=False)  # the index in `text` at which that generation began to write


UNKNOWN_ORIGIN = Origin()
