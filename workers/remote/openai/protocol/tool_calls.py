"""Assembles the tool calls of one response from their streamed deltas."""

import json
from dataclasses import dataclass, field

from scaffolding.types.prompt import ToolCall
from scaffolding.types.tasks import GenerateTask, call_id
from scaffolding.workers.remote.openai.protocol.schema import ToolCallDelta


@dataclass(slots=True)
class _PartialCall:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class ToolCallAccumulator:
    def __init__(self) -> None:
        self._calls: list[_PartialCall] = []
        self._latest: dict[int | None, _PartialCall] = {}  # The call in progress at each of the server's indices.

    def feed(self, delta: ToolCallDelta, *, whole: bool) -> int:
        """Add one delta, or with `whole` a complete call. Return its length in characters, for estimating tokens."""
        call, name, arguments = self._latest.get(delta.index), delta.function.name, delta.function.arguments
        # Some servers give all calls the same index, or none, and some give each delta a new id. So a new call is
        # recognised by a second function name.
        if whole or call is None or (name and call.name and (name != call.name or delta.id != call.id)):
            call = self._latest[delta.index] = _PartialCall()
            self._calls.append(call)
        call.id, call.name = call.id or delta.id or "", call.name or name or ""
        call.arguments.append(json.dumps(arguments) if isinstance(arguments, dict) else arguments or "")
        return len(name or "") + len(call.arguments[-1])

    def finish(self, task: GenerateTask, *, cut_off: bool = False) -> tuple[ToolCall, ...]:
        """The complete calls. A missing or repeated id is replaced, since results are matched to calls by id.

        In a turn that was `cut_off` the last call never counts, since some servers repair its unfinished arguments.
        """
        calls: dict[str, ToolCall] = {}
        for index, call in enumerate(self._calls[:-1] if cut_off else self._calls):
            own = call.id if call.id and call.id not in calls else call_id(task, index)
            calls[own] = ToolCall(id=own, name=call.name, arguments="".join(call.arguments) or "{}")
        return tuple(calls.values())
