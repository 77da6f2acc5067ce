"""The search tree that a trace holds. Its spans are the tree of calls, in which a search is a flat list of steps."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from scaffolding.errors import ConfigError
from scaffolding.tracing.span import Span


class SearchTree:
    """Each generation under the one that it continues, and first steps under the controller that grew them.

    A *search* is the innermost controller that holds a first step and all that descends from it. Controllers inside a
    search, and those that wrap a single row, get no row. Nothing here recurses: a path may be thousands of steps long.
    """

    def __init__(self, spans: Sequence[Span]) -> None:
        _check_links(spans)
        self._spans = spans
        self._generations = [span for span in spans if span.kind == "generate"]
        self._continued = {span.source for span in self._generations}
        self._fruitful = {span.inserted for span in self._generations if span.id in self._continued}
        self._scores: dict[int | None, list[Span]] = defaultdict(list)
        for span in spans:
            if span.kind == "score":
                self._scores[span.source].append(span)
        self._dropped = {span.source for span in spans if span.kind == "controller" and span.finish_reason == "pruned"}

        self._depth: dict[int, int] = {}  # steps above a generation
        self._search: dict[int | None, int | None] = {None: None}  # of a generation or controller, if it is in one
        self._find_searches()
        self._deepest = Counter[int | None]()
        for span in self._generations:
            search = self._search[span.id]
            self._deepest[search] = max(self._deepest[search], self._depth[span.id])
        self._finalists = {
            chosen
            for span in spans
            if span.kind == "controller" and self._search[span.id] in (None, span.id)
            for chosen in (span.source, *span.among)
        }

        self.parents = self._rows()  # by span id, for the spans that get a row
        self.winning: set[int] = set()
        row = spans[0].source if spans else None
        while row is not None:
            self.winning.add(row)
            row = self.parents[row]
        self.winning |= {span.id for span in spans if span.kind == "tool" and span.source in self.winning}

    def state(self, span: Span) -> str:
        """What became of a span: its status, or for a generation `winner`, `pruned`, `probe` or `cut off`."""
        if span.kind != "generate":
            return span.status
        if span.id == self._spans[0].source:
            return "winner"
        if span.id in self._dropped:
            return "pruned"
        if span.status != "ok" or span.id in self._continued:
            return span.status
        scores = self._scores.get(span.id, [])
        if scores and all(score.status != "ok" for score in scores):
            return scores[-1].status
        search = self._search[span.id]
        if search is None or span.id in self._finalists or (span.prompt is not None and span.source is not None):
            return "cut off" if span.finish_reason == "length" else "ok"
        if span.source is not None and span.inserted and span.inserted not in self._fruitful and not scores:
            return "probe"
        # A search that was stopped had not yet decided on its deepest steps.
        decided = self._spans[search].status == "ok" or self._depth[span.id] < self._deepest[search]
        return "pruned" if decided and span.finish_reason in ("stop", "length") else "ok"

    def _find_searches(self) -> None:
        first: dict[int, int] = {}  # a generation's first step
        homes: dict[int, int | None] = {}  # the search of each first step that was continued
        for span in self._generations:
            if span.source is None:
                first[span.id], self._depth[span.id] = span.id, 0
            else:
                root = first[span.id] = first[span.source]
                self._depth[span.id] = self._depth[span.source] + 1
                homes[root] = self._common_caller(homes.get(root, self._spans[root].parent), span.parent)
        searches = set(homes.values())
        for span in self._spans:
            inherited = span.id if span.id in searches else self._search[span.parent]
            self._search[span.id] = homes.get(first.get(span.id, -1), inherited)

    def _common_caller(self, one: int | None, other: int | None) -> int | None:
        while one != other:
            if one is None or other is None:
                return None
            one, other = min(one, other), self._spans[max(one, other)].parent  # a caller opens before its calls
        return one

    def _rows(self) -> dict[int, int | None]:
        spans = self._spans
        callers = {span.parent for span in spans}
        passed_up = {(span.parent, span.error) for span in spans}
        # A controller that called nothing, or raised an error of its own, is the only witness of that.
        needed = {
            span.id
            for span in spans
            if span.kind == "controller"
            and (
                span.parent is None
                or self._search[span.id] == span.id
                or (span.id not in callers and span.status != "ok")
                or (span.error is not None and (span.id, span.error) not in passed_up)
            )
        }
        parents: dict[int, int | None] = {}
        for span in spans:
            search = self._search[span.id]
            if span.kind in ("generate", "tool") and span.source is not None:
                parents[span.id] = span.source
            elif span.kind in ("generate", "tool") or (span.kind == "score" and span.source is None):
                parents[span.id] = span.parent if search is None else search
            elif span.kind == "controller" and (search is None or span.id in needed):
                outer = self._search[span.parent]
                parents[span.id] = span.parent if outer is None else outer

        below = Counter(parents.values())
        for row in reversed(parents):  # an empty controller is no row of its caller's
            if spans[row].kind == "controller" and row not in needed and not below[row]:
                below[parents[row]] -= 1
        stand_in: dict[int | None, int | None] = {None: None}
        rows: dict[int, int | None] = {}
        for row, parent in parents.items():
            if spans[row].kind == "controller" and row not in needed and below[row] < 2:
                stand_in[row] = stand_in[parent]
            else:
                stand_in[row], rows[row] = row, stand_in[parent]
        return rows


def _check_links(spans: Sequence[Span]) -> None:
    """A stored trace may have been edited, and a loop in its links would never end."""

    def leads_to(link: int | None, kind: str, before: int) -> bool:
        return link is None or (0 <= link < before and spans[link].kind == kind)

    for index, span in enumerate(spans):
        limit = len(spans) if span.kind == "controller" else index
        sources = all(leads_to(link, "generate", limit) for link in (span.source, *span.among))
        if span.id != index or not leads_to(span.parent, "controller", index) or not sources:
            raise ConfigError(f"The trace is damaged: span {index} has a wrong id, parent, source or among.")
