"""Serves the parent's requests, one JSON value a line, until stdin closes.

The first line printed is `true`, or the reason why this process cannot work. After that, a reply is null if the request
ran out of CPU time, and otherwise:

    ["readable", formula]       whether it can be parsed
    ["fingerprint", formula]    [labels, sought], or false if it has none
    ["equal", a, b]             whether they are equal
"""

import gc
import json
import sys
from collections.abc import Callable

from .cpu_limit import TooHard, cpu_limit

gc.disable()  # The imports make many objects that live for ever. Scanning them would slow the start and every request.
try:
    from .equality import equal
    from .fingerprint import fingerprint
    from .formulas import disable_string_parser, examine
    from .number_sets import SET_NOTATION, number_set
    from .prediction_cache import cache_predictions
except ImportError as error:
    print(json.dumps(str(error)))
    sys.exit(1)
gc.freeze()
gc.enable()


def readable(latex: str) -> bool:
    return bool((SET_NOTATION.search(latex) and number_set(latex)) or examine(latex))


# Each request's function, and its limit in CPU-seconds.
REQUESTS: dict[str, tuple[Callable[..., object], float]] = {
    "readable": (readable, 1.0),
    "fingerprint": (fingerprint, 0.4),
    "equal": (equal, 1.0),
}


def reply(request: str, *formulas: str) -> object:
    function, seconds = REQUESTS[request]
    try:
        with cpu_limit(seconds):
            return function(*formulas)
    except TooHard:
        return None
    except MemoryError:  # This says nothing about the formulas. The process ends, and the parent asks a new one.
        raise
    except Exception:  # The parser raises a bare Exception for anything that it cannot read.
        return False


def main() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr  # A library's stray print must not be taken for a reply.
    disable_string_parser()
    cache_predictions()
    print("true", file=replies, flush=True)
    for line in sys.stdin:
        print(json.dumps(reply(*json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    main()
