"""Runs one tool call through the budget and the scheduler, and turns its outcome into text for the model."""

import asyncio
from collections.abc import Sequence
from functools import partial

from scaffolding.errors import WorkerError, WorkerUnavailable
from scaffolding.runtime.budget import Limits
from scaffolding.runtime.run import Run, within_deadline
from scaffolding.tools.function import sources_by_tool_name
from scaffolding.tools.source import MAX_OUTPUT, ToolSource
from scaffolding.tracing.lineage import clipped
from scaffolding.tracing.span import Span
from scaffolding.types.prompt import ToolCall
from scaffolding.worker import Worker


async def open_tools(run: Run, sources: Sequence[ToolSource], limits: Limits) -> dict[str, ToolSource]:
    await within_deadline(limits.deadline, run.scheduler.sources.open(sources))
    return sources_by_tool_name(sources)


async def call_tool(run: Run, call: ToolCall, owners: dict[str, ToolSource], span: Span, limits: Limits) -> None:
    """Run `call`. The reply for the model is left in `span.text`, even when this raises `WorkerError`."""
    span.prompt, span.source = clipped(call.arguments), _caller(run.spans, span)
    source = owners.get(call.name)
    try:
        if source is None:
            raise WorkerError(f"There is no tool named {call.name!r:.80}. The tools are: {', '.join(owners)}.")
        span.text = _truncated(await _submit(run, call, source, span, limits), source.max_output)
    except WorkerError as error:
        message = _truncated(str(error), source.max_output if source else MAX_OUTPUT)
        span.text = f"Error: {message}"
        kind = WorkerUnavailable if isinstance(error, WorkerUnavailable) else WorkerError
        raise kind(message) from error.__cause__


async def _submit(run: Run, call: ToolCall, source: ToolSource, span: Span, limits: Limits) -> str:
    attempt, repeatable = source.prepare(call.name, call.arguments), source.may_repeat(call.name)
    limits.spend_tool_call()
    pool = run.scheduler.tool_pool(source)

    async def work(worker: Worker) -> str:
        span.worker, span.attempts = worker.name, span.attempts + 1
        try:
            async with asyncio.timeout(source.timeout):
                return await attempt()
        except TimeoutError:
            raise WorkerError(f"{call.name} timed out after {source.timeout:g} seconds.") from None
        except WorkerUnavailable as error:
            if repeatable:
                raise
            # `WorkerUnavailable` would start a back-off, which would only delay the other calls.
            raise WorkerError(str(error)) from error.__cause__

    attempts = pool.retrying(partial(pool.call, run, span.path, work), repeatable=lambda: repeatable)
    return await within_deadline(limits.deadline, attempts)


def _caller(spans: list[Span], call: Span) -> int | None:
    """The last generation that asked this call's controller for tools."""
    for index in range(call.id - 1, call.parent or 0, -1):
        if (span := spans[index]).parent == call.parent and span.finish_reason == "tool":
            return span.id if span.kind == "generate" else span.source
    return None


def _truncated(text: str, limit: int) -> str:
    # Half of a surrogate pair, as in an undecodable file name, is refused by tokenizers and by JSON.
    kept = text[:limit].encode(errors="replace").decode()
    return kept if len(text) <= limit else f"{kept}\n[Cut off after {limit} of {len(text)} characters.]"
