"""The tool calls of one reply, put together from a stream's pieces."""

import json
from dataclasses import dataclass, field

from scaffolding.types.prompt import ToolCall
from scaffolding.types.tasks import GenerateTask, call_id
from scaffolding.workers.remote.openai.schema import CallPiece


@dataclass(slots=True)
class _Call:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class CallCollector:
    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._latest: dict[int | None, _Call] = {}  # by the server's index

    def take(self, piece: CallPiece, *, whole: bool) -> int:
        """Returns the number of characters that it held."""
        call, name, arguments = self._latest.get(piece.index), piece.function.name, piece.function.arguments
        # Some servers give all calls one index, or none, and some a new id to each piece. A second name tells.
        if whole or call is None or (name and call.name and (name != call.name or piece.id != call.id)):
            call = self._latest[piece.index] = _Call()
            self._calls.append(call)
        call.id, call.name = call.id or piece.id or "", call.name or name or ""
        call.arguments.append(json.dumps(arguments) if isinstance(arguments, dict) else arguments or "")
        return len(name or "") + len(call.arguments[-1])

    def finish(self, task: GenerateTask) -> tuple[ToolCall, ...]:
        """Each call gets an id of its own, by which its result is matched to it."""
        calls: dict[str, ToolCall] = {}
        for index, call in enumerate(self._calls):
            own = call.id if call.id and call.id not in calls else call_id(task, index)
            calls[own] = ToolCall(id=own, name=call.name, arguments="".join(call.arguments) or "{}")
        return tuple(calls.values())
