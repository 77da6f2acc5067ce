"""OpenTelemetry spans for runs and their tasks, by the GenAI semantic conventions.

The choice is made once for each run, so a run without a tracer provider is a plain `Run` and pays nothing per task.
All text goes through `escape_surrogates`, since a lone surrogate would make an exporter drop its whole batch.
"""

import json
import os
import sys
from typing import Any

from scaffolding.answers.kinds import Kind
from scaffolding.runtime.budget import Limits
from scaffolding.runtime.generation import Generation
from scaffolding.runtime.run import Run
from scaffolding.scheduling.scheduler import Scheduler
from scaffolding.tracing.span import Span, SpanKind
from scaffolding.types.base import escape_surrogates
from scaffolding.types.candidate import Candidate
from scaffolding.types.image import Image
from scaffolding.types.prompt import Message, Prompt, ToolCall, tool_json
from scaffolding.types.sampling import Sampling, options_in_use

_CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_CONTENT_WANTED = {"true", "span_only", "span_and_event"}
_OPTIONAL_OPTIONS = {"top_p", "top_k", "presence_penalty", "frequency_penalty"}
_FINISH_REASONS = {"end": "stop", "tool": "tool_call"}  # where the conventions' word differs from ours


def new_run(scheduler: Scheduler, seed: int, kind: Kind) -> Run:
    """A run, traced if there is a tracer provider. Setting one imports OpenTelemetry, so we never need to."""
    if trace := sys.modules.get("opentelemetry.trace"):
        provider = trace.get_tracer_provider()
        if not isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
            return _ObservedRun(scheduler, seed, kind, provider.get_tracer("scaffolding"))
    return Run(scheduler, seed, kind)


class _ObservedRun(Run):
    """Mirrors each of our spans in an OpenTelemetry span.

    That span is the current one while it is open, so the spans that a tool or a reward creates nest inside it.
    """

    def __init__(self, scheduler: Scheduler, seed: int, kind: Kind, tracer: Any) -> None:
        super().__init__(scheduler, seed, kind)
        self._tracer = tracer
        self._trace, self._context = sys.modules["opentelemetry.trace"], sys.modules["opentelemetry.context"]
        self._content = os.environ.get(_CONTENT_VARIABLE, "").lower() in _CONTENT_WANTED
        # For the id of each open span: its OpenTelemetry span, and the token that detaches it from the context.
        self._open: dict[int, tuple[Any, object]] = {}

    def open_span(self, parent: int | None, kind: SpanKind, name: str, path: tuple[int, ...]) -> Span:
        span = super().open_span(parent, kind, name, path)
        title, attributes = _name_and_attributes(span)
        otel_span = self._tracer.start_span(
            title,
            kind=self._trace.SpanKind.CLIENT if kind == "generate" else self._trace.SpanKind.INTERNAL,
            attributes=attributes | {"scaffolding.path": path},
        )
        self._open[span.id] = otel_span, self._context.attach(self._trace.set_span_in_context(otel_span))
        return span

    def close_span(self, span: Span, error: BaseException | None) -> None:
        super().close_span(span, error)
        otel_span, token = self._open.pop(span.id)
        if not isinstance(error, GeneratorExit):  # The garbage collector raises that, in another task's context.
            self._context.detach(token)
        otel_span.set_attributes(_outcome(span))
        if span.parent is None:
            otel_span.set_attributes({f"scaffolding.usage.{name}": value for name, value in self.usage})
            otel_span.set_attribute("scaffolding.seed", str(self.seed))  # any integer, so it may not fit 64 bits
        if self._content:
            otel_span.set_attributes(_content(span))
        if span.status in ("failed", "budget"):
            cause = type(error).__name__
            otel_span.set_attribute("error.type", cause)
            # A message may quote the prompt or the output.
            otel_span.set_status(
                self._trace.StatusCode.ERROR, escape_surrogates(span.error or cause) if self._content else cause
            )
        otel_span.end()

    async def generate(self, generation: Generation, span: Span, limits: Limits) -> Candidate:
        otel_span, task = self._open[span.id][0], generation.task
        if not otel_span.is_recording():
            return await super().generate(generation, span, limits)
        otel_span.set_attributes(_request(task.sampling) | {"gen_ai.request.seed": task.seed})
        if self._content:
            otel_span.set_attributes(_input(task.prompt, task.prefix, task.sampling))
        calls: tuple[ToolCall, ...] = ()
        try:
            candidate = await super().generate(generation, span, limits)
            calls = candidate.tool_calls
            return candidate
        finally:
            workers = self.scheduler.pool(span.name).workers if span.worker else ()
            worker = next((each for each in workers if each.name == span.worker), None)
            # A remote worker knows more: its server, and the model's name there.
            served = {"gen_ai.request.model": span.worker or span.name} | getattr(worker, "_span_attributes", {})
            operation = "text_completion" if task.prompt.messages is None else "chat"
            otel_span.update_name(f"{operation} {served['gen_ai.request.model']}")
            otel_span.set_attributes(served | {"gen_ai.operation.name": operation})
            if self._content:
                output = _message(Message(role="assistant", content=span.text, tool_calls=calls))
                otel_span.set_attribute("gen_ai.output.messages", _json([output | {"finish_reason": _finish(span)}]))


def _name_and_attributes(span: Span) -> tuple[str, dict[str, Any]]:
    """The OpenTelemetry span's name, and the attributes that a trace sampler can see."""
    if span.kind == "generate":
        attributes = {"gen_ai.operation.name": "chat", "gen_ai.provider.name": "scaffolding"}
        return "chat", attributes | {"scaffolding.role": span.name}
    if span.kind == "score":
        return f"score {span.name}", {"scaffolding.role": span.name}
    name = escape_surrogates(span.name)
    if span.kind == "tool":
        return f"execute_tool {name}", {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
    if name == "Agent":
        return f"invoke_agent {name}", {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
    if span.parent is None:
        return f"invoke_workflow {name}", {"gen_ai.operation.name": "invoke_workflow", "gen_ai.workflow.name": name}
    return name, {}


def _request(sampling: Sampling) -> dict[str, Any]:
    # The worker chooses the options that are not set.
    names = ({"temperature", "max_tokens"} & sampling.model_fields_set) | (options_in_use(sampling) & _OPTIONAL_OPTIONS)
    attributes = {f"gen_ai.request.{name}": getattr(sampling, name) for name in names}
    return attributes | {"gen_ai.output.type": "text" if sampling.json_schema is None else "json"}


def _outcome(span: Span) -> dict[str, Any]:
    attributes: dict[str, Any] = {"scaffolding.status": span.status}
    if span.kind != "controller":
        attributes["scaffolding.attempts"] = span.attempts
    if span.worker:
        attributes["scaffolding.worker"] = span.worker
    if span.score is not None:
        attributes["scaffolding.score"] = span.score
    if span.kind == "generate":
        attributes |= {
            "gen_ai.usage.input_tokens": span.prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": span.cached_tokens,
            "gen_ai.usage.output_tokens": span.completion_tokens,
            "gen_ai.response.finish_reasons": [_finish(span)],
        }
    return attributes


def _finish(span: Span) -> str:
    reason = span.finish_reason or ("cancelled" if span.status == "cancelled" else "error")
    return _FINISH_REASONS.get(reason, reason)


def _content(span: Span) -> dict[str, str]:
    texts = {"scaffolding.answer": span.answer}
    if span.kind == "tool":
        texts |= {"gen_ai.tool.call.arguments": span.prompt, "gen_ai.tool.call.result": span.text}
    return {name: escape_surrogates(text) for name, text in texts.items() if text}


def _input(prompt: Prompt, prefix: str, sampling: Sampling) -> dict[str, Any]:
    messages = list(prompt.messages or [Message(role="user", content=prompt.question)])
    if prefix:
        messages.append(Message(role="assistant", content=prefix))
    attributes: dict[str, Any] = {"gen_ai.input.messages": _json(list(map(_message, messages)))}
    if prompt.tools:
        tools = [{"type": "function", **tool_json(tool)["function"]} for tool in prompt.tools]
        attributes["gen_ai.tool.definitions"] = _json(tools)
    if sampling.stop:
        attributes["gen_ai.request.stop_sequences"] = list(map(escape_surrogates, sampling.stop))
    return attributes


def _message(message: Message) -> dict[str, Any]:
    parts: list[dict[str, Any]] = []
    if message.role == "tool":
        parts.append({"type": "tool_call_response", "id": message.tool_call_id, "response": message.content})
    else:
        parts += map(_part, message.parts)
    return {"role": message.role, "parts": parts + [{"type": "tool_call", **dict(call)} for call in message.tool_calls]}


def _part(part: str | Image) -> dict[str, Any]:
    """An image is given by its digest alone, because every sample's span would repeat its bytes."""
    if isinstance(part, str):
        return {"type": "text", "content": part}
    return {"type": "image", "mime_type": part.media_type, "sha256": part.digest}


def _json(value: object) -> str:
    return escape_surrogates(json.dumps(value, ensure_ascii=False))
