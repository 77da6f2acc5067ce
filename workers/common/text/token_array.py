"""The compact array type that holds token ids."""

from array import array
from collections.abc import Iterable
from typing import TypeAlias

# A list holds each token as a Python object, which makes long prompts slow to copy, compare and garbage-collect.
Tokens: TypeAlias = "array[int]"


def token_array(tokens: Iterable[int] = ()) -> Tokens:
    return array("i", tokens)
