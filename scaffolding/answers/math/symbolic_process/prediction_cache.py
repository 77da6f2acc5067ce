"""Makes the LaTeX parser some ten times faster on formulas that differ only in their numbers, as a vote's often do.

The grammar is ambiguous, so ANTLR spends nearly all its time on predictions that need the full context, and it does not
cache those. They depend only on the types of the tokens, the position, and the rules that are being parsed.
"""

from functools import lru_cache
from typing import Any

from antlr4 import ParserATNSimulator

_predict = ParserATNSimulator.adaptivePredict


def cache_predictions() -> None:
    ParserATNSimulator.adaptivePredict = _cached_predict


@lru_cache(maxsize=256)
def _predictions(token_types: tuple[int, ...]) -> dict[tuple[int, ...], int]:
    return {}


def _cached_predict(simulator: Any, tokens: Any, decision: int, context: Any) -> int:
    tokens.fill()
    known = _predictions(tuple(token.type for token in tokens.tokens))
    place, rule = [decision, tokens.index], context
    while rule is not None:
        place.append(rule.invokingState)
        rule = rule.parentCtx
    if (key := tuple(place)) not in known:
        known[key] = _predict(simulator, tokens, decision, context)
    return known[key]
