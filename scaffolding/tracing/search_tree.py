"""Rebuilds the search tree from a trace, for the HTML page.

Spans form a call tree, in which all the steps of a search are siblings. Their `source` links say which step each one
continues, and those links give the search tree.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

from scaffolding.errors import ConfigError
from scaffolding.tracing.span import Span


class SearchTree:
    """Puts each generation under the one that it continues, and each first step under the controller of its search.

    A *search* is the innermost controller whose calls include a first step and all its continuations. A *row* is a span
    that the page shows in this tree. Controllers inside a search get no row, nor do those that wrap a single row.
    Nothing here is recursive, because a path may be thousands of steps long.
    """

    def __init__(self, spans: Sequence[Span]) -> None:
        _check_links(spans)
        self._spans = spans
        self._generations = [span for span in spans if span.kind == "generate"]
        self._continued = {span.source for span in self._generations}
        # Appended texts that led somewhere, such as "Wait". A dead end after any other appended text is a probe.
        self._continued_insertions = {span.inserted for span in self._generations if span.id in self._continued}
        self._scores: dict[int | None, list[Span]] = defaultdict(list)
        for span in spans:
            if span.kind == "score":
                self._scores[span.source].append(span)
        self._pruned = {span.source for span in spans if span.kind == "controller" and span.finish_reason == "pruned"}

        self._depth: dict[int, int] = {}  # The number of steps before each generation.
        self._search: dict[int | None, int | None] = {None: None}  # The id of the search that each span is in, or None.
        self._find_searches()
        self._deepest = Counter[int | None]()
        for span in self._generations:
            search = self._search[span.id]
            self._deepest[search] = max(self._deepest[search], self._depth[span.id])
        # The generations that a search, or a controller outside any search, returned or chose from.
        self._finalists = {
            chosen
            for span in spans
            if span.kind == "controller" and self._search[span.id] in (None, span.id)
            for chosen in (span.source, *span.among)
        }

        self.parents = self._rows()  # The parent row of each span that gets a row, by span id.
        self.winning: set[int] = set()  # The rows from the root to the winner, and their tool calls.
        row = spans[0].source if spans else None
        while row is not None:
            self.winning.add(row)
            row = self.parents[row]
        self.winning |= {span.id for span in spans if span.kind == "tool" and span.source in self.winning}

    def state(self, span: Span) -> str:
        """The label of a span's row. It is the span's status, or `winner`, `pruned`, `probe` or `cut off`."""
        if span.kind != "generate":
            return span.status
        if span.id == self._spans[0].source:
            return "winner"
        if span.id in self._pruned:
            return "pruned"
        if span.status != "ok" or span.id in self._continued:
            return span.status
        scores = self._scores.get(span.id, [])
        if scores and all(score.status != "ok" for score in scores):
            return scores[-1].status
        search = self._search[span.id]
        if search is None or span.id in self._finalists or (span.prompt is not None and span.source is not None):
            return "cut off" if span.finish_reason == "length" else "ok"
        if span.source is not None and span.inserted and span.inserted not in self._continued_insertions and not scores:
            return "probe"
        # If a search was interrupted, its deepest steps were still undecided, and so were not pruned.
        decided = self._spans[search].status == "ok" or self._depth[span.id] < self._deepest[search]
        return "pruned" if decided and span.finish_reason in ("stop", "length") else "ok"

    def _find_searches(self) -> None:
        first: dict[int, int] = {}  # The first step of each generation's path.
        search_of_root: dict[int, int | None] = {}  # The search of each first step that was continued.
        for span in self._generations:
            if span.source is None:
                first[span.id], self._depth[span.id] = span.id, 0
            else:
                root = first[span.id] = first[span.source]
                self._depth[span.id] = self._depth[span.source] + 1
                search_of_root[root] = self._common_caller(
                    search_of_root.get(root, self._spans[root].parent), span.parent
                )
        searches = set(search_of_root.values())
        for span in self._spans:
            inherited = span.id if span.id in searches else self._search[span.parent]
            self._search[span.id] = search_of_root.get(first.get(span.id, -1), inherited)

    def _common_caller(self, one: int | None, other: int | None) -> int | None:
        """The lowest common ancestor of two controllers in the call tree."""
        while one != other:
            if one is None or other is None:
                return None
            # A parent's id is lower than its children's.
            one, other = min(one, other), self._spans[max(one, other)].parent
        return one

    def _rows(self) -> dict[int, int | None]:
        spans = self._spans
        callers = {span.parent for span in spans}
        child_errors = {(span.parent, span.error) for span in spans}
        # These controllers always get a row: the root, searches, and those whose failure no other row would show.
        needed = {
            span.id
            for span in spans
            if span.kind == "controller"
            and (
                span.parent is None
                or self._search[span.id] == span.id
                or (span.id not in callers and span.status != "ok")
                or (span.error is not None and (span.id, span.error) not in child_errors)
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

        child_count = Counter(parents.values())
        for row in reversed(parents):  # A controller without rows of its own does not count as a child.
            if spans[row].kind == "controller" and row not in needed and not child_count[row]:
                child_count[parents[row]] -= 1
        nearest_row: dict[int | None, int | None] = {None: None}
        rows: dict[int, int | None] = {}
        for row, parent in parents.items():
            if spans[row].kind == "controller" and row not in needed and child_count[row] < 2:
                nearest_row[row] = nearest_row[parent]
            else:
                nearest_row[row], rows[row] = row, nearest_row[parent]
        return rows


def _check_links(spans: Sequence[Span]) -> None:
    """Refuse a trace with invalid links. A stored one may have been edited, and a cycle would hang the walks above."""

    def leads_to(link: int | None, kind: str, before: int) -> bool:
        return link is None or (0 <= link < before and spans[link].kind == kind)

    for index, span in enumerate(spans):
        limit = len(spans) if span.kind == "controller" else index
        sources = all(leads_to(link, "generate", limit) for link in (span.source, *span.among))
        if span.id != index or not leads_to(span.parent, "controller", index) or not sources:
            raise ConfigError(f"The trace is damaged: span {index} has a wrong id, parent, source or among.")
