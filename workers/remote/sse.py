"""Server-sent events, from bytes that arrive in pieces of any size."""


class EventParser:
    """Gives each event's data as bytes, so a character that was split across reads is whole before it is decoded."""

    def __init__(self) -> None:
        self._line = bytearray()  # the line that has not ended yet
        self._data = bytearray()  # the event that has not ended yet

    @property
    def pending(self) -> int:
        """Bytes held back."""
        return len(self._line) + len(self._data)

    def feed(self, piece: bytes) -> list[bytes]:
        ended, newline, rest = piece.rpartition(b"\n")
        if not newline:
            self._line += rest
            return []
        lines = (self._line + ended).split(b"\n")
        self._line = bytearray(rest)
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data += line[5:].strip() + b"\n"
            elif not line.strip():
                if data := self._data.strip():
                    events.append(bytes(data))
                self._data.clear()
        return events
