"""Checks whether a server continues a last assistant message exactly, where its rendered prompt cannot be seen.

The evidence is the number of prompt tokens that the server reports for a few requests of one token each.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple


class PrefillCheck(NamedTuple):
    is_exact: bool  # The template adds nothing before a partial turn, and does not trim it.
    keeps_thoughts: bool  # Nor does it remove a thought from it.


async def check_prefill(count_prompt: Callable[[str], Awaitable[int]]) -> PrefillCheck:
    """`count_prompt(prefix)` gives the prompt tokens of a fixed question whose answer begins with `prefix`."""
    prefixes = "", "a", "a\n\n", "a\n\na", "<think>a a a a</think> a"
    counts = await asyncio.gather(*map(count_prompt, prefixes), return_exceptions=True)
    for count in counts:
        if isinstance(count, BaseException):
            raise count
    empty, word, ended, parted, thought = (count for count in counts if isinstance(count, int))
    trims = ended == word and parted > word + 1  # The blank line counts between two words, and not after the last.
    return PrefillCheck(is_exact=empty <= word <= empty + 1 and not trims, keeps_thoughts=thought > word + 1)
