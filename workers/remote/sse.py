"""An incremental parser of server-sent events (SSE), and of the JSON lines that Ollama streams."""


class EventParser:
    """Returns each event's data as bytes, so a character that was split across reads is whole before it is decoded."""

    def __init__(self, *, lines: bool = False) -> None:
        self._lines = lines  # Each line is an event.
        self._line = bytearray()  # The start of a line whose newline has not arrived.
        self._data = bytearray()  # The data of an event whose blank line has not arrived.

    @property
    def pending(self) -> int:
        """The number of buffered bytes, by which the caller limits the size of an event."""
        return len(self._line) + len(self._data)

    def feed(self, piece: bytes) -> list[bytes]:
        ended, newline, rest = piece.rpartition(b"\n")
        if not newline:
            self._line += rest
            return []
        lines = (self._line + ended).split(b"\n")
        self._line = bytearray(rest)
        if self._lines:
            return [bytes(line) for line in lines if line.strip()]
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data += line[5:].strip() + b"\n"
            elif not line.strip():
                if data := self._data.strip():
                    events.append(bytes(data))
                self._data.clear()
        return events
