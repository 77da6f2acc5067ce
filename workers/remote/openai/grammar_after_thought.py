"""Lets a model think before a grammar applies, on a server whose grammar would begin at the first token."""

from scaffolding.reasoning.formats import FORMATS, THINK, ThoughtFormat
from scaffolding.reasoning.parser import parse_turn
from scaffolding.types.sampling import merged, split_stops
from scaffolding.types.tasks import Delta, GenerateTask
from scaffolding.worker import Emit
from scaffolding.workers.remote.openai.completion import Completer
from scaffolding.workers.remote.openai.prompting.prompts import PreparedPrompt
from scaffolding.workers.remote.openai.protocol.turn import ThoughtSkipped
from scaffolding.workers.remote.openai.server import Server


async def generate_constrained(
    completer: Completer, server: Server, task: GenerateTask, prompt: PreparedPrompt, emit: Emit
) -> Delta:
    """A server with a reasoning parser waits for the thought's end by itself. Only a response shows if it has one."""
    opener, controls = prompt.opener or "", server.controls
    format = next((each for each in FORMATS if each.opener == opener), controls.format or THINK)
    # A system prompt may switch thinking off too, and the template then closes the thought.
    thinks = opener or (prompt.is_chat and controls.is_on(task.sampling) and format.closer not in prompt.text[-20:])
    can_split = server.profile.raw_grammars and completer.prompts.can_send_raw(task.prompt)
    waits = completer.parses_thoughts if prompt.is_chat and not server.profile.restarts_for_grammar else False
    if waits or not (thinks and can_split):
        return (await completer.complete(task, prompt, emit)).last
    if waits is None:
        counts: list[int] = []
        try:
            return (await completer.complete(task, prompt, _counting(emit, counts), must_think=True)).last
        except ThoughtSkipped:
            completer.parses_thoughts = completer.parses_thoughts or False
        if (left := task.sampling.max_tokens - sum(counts)) <= 0:
            return Delta(finish_reason="length")
        task = task.model_copy(update={"sampling": merged(task.sampling, {"max_tokens": left})})
    return await _think_then_answer(completer, task, format, opener, emit)


def _counting(emit: Emit, counts: list[int]) -> Emit:
    def count(delta: Delta) -> None:
        counts.append(delta.completion_tokens)
        emit(delta)

    return count


async def _think_then_answer(
    completer: Completer, task: GenerateTask, format: ThoughtFormat, opener: str, emit: Emit
) -> Delta:
    """Sample the thought freely, and then continue it under the grammar. `opener` is the prompt's, if it has one."""
    sampling, prefix = task.sampling, "" if opener else format.opener
    stops = (*split_stops(sampling)[0], format.closer)
    free = merged(sampling, {"json_schema": None, "regex": None, "stop": stops, "stop_in_thought": stops})
    thinking = task.model_copy(update={"sampling": free, "prefix": prefix})
    counts: list[int] = []
    count = _counting(emit, counts)
    emit(Delta(text=prefix, thought_opener=opener))
    last, turn, _ = await completer.complete(thinking, await completer.prepare(thinking), count)
    text = prefix + turn.text
    is_closed = parse_turn(text, opener).unclosed is None
    if last.finish_reason != "end" and not is_closed:
        return last
    ending = format.header if is_closed else format.ending
    count(last.model_copy(update={"text": last.text + ending, "finish_reason": None}))
    if (left := sampling.max_tokens - sum(counts)) <= 0:
        return Delta(finish_reason="length")
    rest = merged(sampling, {"max_tokens": left})
    answering = task.model_copy(update={"sampling": rest, "prefix": text + ending})
    return (await completer.complete(answering, await completer.prepare(answering), emit)).last
