"""Translates between OpenAI's API and Ollama's own, so that the rest of this package speaks only the first."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, Field, NonNegativeInt

from scaffolding.workers.remote.openai.protocol.schema import ToolCallDelta, parse

_OPTIONS = "temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "seed"


class ModelDetails(BaseModel):
    """The response of /api/show."""

    capabilities: list[str] = []
    parameters: str = ""  # The Modelfile's, as a name and a value on each line.
    template: str = ""

    @property
    def defaults(self) -> dict[str, Any]:
        values = {}
        for line in self.parameters.splitlines():
            with suppress(ValueError):
                name, value = line.split()
                values[name] = float(value)
        return values


class _DebugInfo(BaseModel):
    rendered_template: str


class Rendered(BaseModel):
    debug_info: _DebugInfo = Field(alias="_debug_info")


class _Message(BaseModel):
    content: str = ""
    thinking: str = ""
    tool_calls: list[ToolCallDelta] = []


class _Event(BaseModel):
    message: _Message | None = None  # From /api/chat.
    response: str = ""  # From /api/generate.
    logprobs: Any = None
    done: bool = False
    done_reason: str = "stop"
    prompt_eval_count: NonNegativeInt = 0
    eval_count: NonNegativeInt | None = None


def request(body: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The route and the body for an OpenAI request. Fields that OpenAI lacks, such as `keep_alive`, pass through."""
    # By default Ollama drops the start of a long prompt, and of a prompt whose answer reaches the context's end.
    fields: dict[str, Any] = {"stream": False, "truncate": False, "shift": False, **body}
    fields.pop("stream_options", None)
    options = {name: fields.pop(name) for name in _OPTIONS if name in fields}
    options |= {"num_predict": fields.pop("max_tokens"), "repeat_penalty": 1.0}
    fields["options"] = options | fields.get("options", {})
    if described := fields.pop("response_format", None):
        fields["format"] = described.get("json_schema", {}).get("schema") or "json"
    if effort := fields.pop("reasoning_effort", None):
        fields["think"] = effort != "none" and effort
    if "messages" in fields:
        names = {call["id"]: call["function"]["name"] for m in fields["messages"] for call in m.get("tool_calls", ())}
        return "../api/chat", fields | {"messages": [_message(message, names) for message in fields["messages"]]}
    if "logprobs" in fields:
        fields |= {"logprobs": True, "top_logprobs": fields["logprobs"]}
    return "../api/generate", fields | {"raw": True, "think": False}  # With `think`, it would parse the text.


def _message(message: Mapping[str, Any], tool_names: Mapping[str, str]) -> dict[str, Any]:
    fields = dict(message)
    if isinstance(parts := message["content"], list):
        fields["content"] = "\n".join(part["text"] for part in parts if "text" in part)
        fields["images"] = [part["image_url"]["url"].partition(",")[2] for part in parts if "image_url" in part]
    if thought := fields.pop("reasoning", None):
        fields["thinking"] = thought
    if calls := message.get("tool_calls"):
        fields["tool_calls"] = [
            {"id": call["id"], "function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
            for call in calls
        ]
    if name := tool_names.get(message.get("tool_call_id", "")):
        fields["tool_name"] = name
    return fields


def as_chunk(reply: Any, worker_name: str) -> dict[str, Any]:
    """A whole response or one event, in OpenAI's form."""
    event = parse(_Event, reply, worker_name)
    choice = {"finish_reason": event.done_reason if event.done else None, "logprobs": {"content": event.logprobs or []}}
    text: dict[str, Any] = {"delta": dict(event.message)} if event.message else {"text": event.response}
    usage = {"prompt_tokens": event.prompt_eval_count, "completion_tokens": event.eval_count}
    return {"choices": [choice | text], "usage": usage}
