"""Workers keep a matched stop string in their text, and OpenAI's clients expect it gone."""

from collections.abc import Sequence


class StopTrimmer:
    """Passes a text through piece by piece, holding back whatever may yet prove to be its final stop string."""

    def __init__(self, stops: Sequence[str], *, keep: bool = False) -> None:
        self._stops = stops
        self._longest = max(map(len, stops), default=0)
        self._keep = keep  # only find out which string matched
        self._held = ""

    def push(self, text: str) -> str:
        pending = self._held + text
        at = max(0, len(pending) - self._longest)
        while at < len(pending) and not any(stop.startswith(pending[at:]) for stop in self._stops):
            at += 1
        self._held = pending[at:]
        return text if self._keep else pending[:at]

    def end(self, *, stopped: bool) -> tuple[str, str | None]:
        """The rest of the text, and the stop string that ended it: the longest, if several end together."""
        matched = max(filter(self._held.endswith, self._stops), key=len, default=None) if stopped else None
        return "" if self._keep else self._held.removesuffix(matched or ""), matched
