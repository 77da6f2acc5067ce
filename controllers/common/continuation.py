"""Stop strings in an answer that is generated in several pieces, such as the steps of a search."""

from scaffolding.runtime.context import Context
from scaffolding.types.candidate import Candidate
from scaffolding.types.stop_strings import find_stop


def cut_at_stop(ctx: Context, parent: Candidate, longer: Candidate, stops: tuple[str, ...]) -> Candidate | None:
    """Finish `longer` at the first of `stops` that ends in the text it added to `parent`. Return None if none does.

    A worker matches stop strings against the new text only, so it misses one that straddles two generations.
    """
    end = find_stop(longer.text, stops, seen=len(parent.text))
    return None if end is None else ctx.finish(longer.model_copy(update={"text": longer.text[:end]}), "stop")
