"""Token ids as a compact array."""

from array import array
from collections.abc import Iterable
from typing import TypeAlias

# In a list every token is a Python object, which makes copying, comparing and garbage collection slow on long prompts.
Tokens: TypeAlias = "array[int]"


def token_array(tokens: Iterable[int] = ()) -> Tokens:
    return array("i", tokens)
