"""Builds the body of a completion request: messages, raw prompts and sampling options."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic_core import from_json, to_json

from scaffolding.errors import ConfigError
from scaffolding.reasoning.parser import parse_turn
from scaffolding.types.image import Image, as_png_or_jpeg
from scaffolding.types.prompt import Message, ToolCall
from scaffolding.types.sampling import Sampling, options_in_use, split_stops, template_kwargs
from scaffolding.types.tasks import GenerateTask
from scaffolding.workers.common.trtllm import TURN_PENALTIES
from scaffolding.workers.remote.openai.defaults import SERVER_DEFAULTS
from scaffolding.workers.remote.openai.profiles import Profile

# Results and budgets depend on these fields, so `extra_body` may not set them.
_RESERVED_FIELDS = {
    "model",
    "messages",
    "prompt",
    "n",
    "stream",
    "stop",
    "max_tokens",
    "max_completion_tokens",
    "tools",
}
_WHOLE_PROMPT = 2**31 - 1  # The server clamps `prompt_ignore_length` to the prompt's length.


def checked_extra_body(extra_body: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        fields = dict(extra_body or {})
        to_json(fields)
    except (TypeError, ValueError):
        raise ConfigError("extra_body must be a dict of values that JSON can hold.") from None
    if taken := fields.keys() & _RESERVED_FIELDS:
        raise ConfigError(f"extra_body cannot set {min(taken)!r}, which comes from the worker, the prompt or Sampling.")
    return fields


def with_extra_body(body: dict[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    """Merge the user's `extra_body` into a request. A value of None removes its field."""
    return {name: value for name, value in {**body, **extra}.items() if value is not None} if extra else body


async def encode_messages(
    messages: Sequence[Message], *, native: bool = False, thought_fields: Sequence[str] = ()
) -> list[dict[str, Any]]:
    """The `messages` field. An earlier turn's thought goes in `thought_fields`, and never in its content.

    With `native`, for our own server, images go unconverted, and turns stay whole and keep their token ids.
    """
    turns = []
    for message in messages:
        turn: dict[str, Any] = {"role": message.role, "content": message.content}
        if message.images:
            turn["content"] = [await _encode_part(part, native) for part in message.parts]
        elif message.role == "assistant" and not native:
            thought, turn["content"], _ = parse_turn(message.content)
            turn |= dict.fromkeys(thought_fields if thought else (), thought)
        if message.tool_calls:
            turn["tool_calls"] = [_encode_call(call, native) for call in message.tool_calls]
        if native and message.token_ids:
            turn["token_ids"] = message.token_ids
        if message.tool_call_id is not None:
            turn["tool_call_id"] = message.tool_call_id
        turns.append(turn)
    return turns


async def _encode_part(part: str | Image, native: bool) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    image = part if native else await asyncio.to_thread(as_png_or_jpeg, part)
    return {"type": "image_url", "image_url": {"url": image.url}}


def _encode_call(call: ToolCall, native: bool) -> dict[str, Any]:
    """Encode an earlier tool call, wrapping malformed arguments in valid JSON.

    Other servers reject a whole chat over malformed arguments, so the model would never see the tool's error.
    """
    arguments = call.arguments if native or _is_object(call.arguments) else json.dumps({"malformed": call.arguments})
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _is_object(text: str) -> bool:
    with suppress(ValueError, TypeError):
        return isinstance(from_json(text, allow_inf_nan=False), dict)
    return False


def raw_prompt_fields(profile: Profile, task: GenerateTask, worker: str) -> dict[str, Any]:
    """The `prompt` field for a prompt of text or token ids, including the prefix to continue."""
    prompt = task.prompt
    form = "token ids" if prompt.text is None else "text"
    if form not in profile.raw_prompts:
        raise ConfigError(f"{worker} cannot take a prompt of raw {form}: send chat messages.")
    if profile.native:
        return {"prompt": prompt.text or prompt.token_ids} | ({"prefix": task.prefix} if task.prefix else {})
    if prompt.text is not None:
        return {"prompt": prompt.text + task.prefix}
    if task.prefix and "both at once" not in profile.raw_prompts:
        raise ConfigError(f"{worker} cannot put text after token ids: to continue, give the prompt as text.")
    return {"prompt": [*(prompt.token_ids or ()), *([task.prefix] if task.prefix else ())]}


def sampling_fields(profile: Profile, task: GenerateTask, defaults: Mapping[str, Any], *, chat: bool) -> dict[str, Any]:
    """The seed, the options and log-probabilities. `defaults` are sent for options that the task leaves unset."""
    sampling = task.sampling
    fields: dict[str, Any] = {
        "seed": task.seed if profile.native else task.seed % 2**31,  # Some servers store the seed in 32 bits.
        **profile.fixed_fields,
    }
    in_use, given = options_in_use(sampling), sampling.model_fields_set
    values = dict(defaults)
    for option in (*profile.options, *profile.generation_config):
        has_default = profile.native or option in SERVER_DEFAULTS
        if option in given if has_default else profile.sends_neutral_options or option in in_use:
            values[option] = getattr(sampling, option)
    for option, name in profile.options.items():
        if option in values:
            fields[name] = values[option] or profile.top_k_disabled if option == "top_k" else values[option]
    if profile.penalizes_prompt and in_use & TURN_PENALTIES:
        fields["prompt_ignore_length"] = _WHOLE_PROMPT
    if profile.generation_config:
        config = {option: values[option] for option in profile.generation_config if option in values}
        fields["generation_config"] = json.dumps({"do_sample": sampling.temperature > 0, **config})
    if sampling.logprobs:
        alternatives = max(sampling.top_logprobs, profile.min_top_logprobs)
        fields |= {"logprobs": True, "top_logprobs": alternatives} if chat else {"logprobs": alternatives}
    return fields


def native_fields(task: GenerateTask, *, chat: bool) -> dict[str, Any]:
    """The fields that only our own server takes, with which its worker gets the task as it is."""
    sampling = task.sampling
    fields = {
        "will_continue": task.will_continue or None,
        "thought_opener": task.thought_opener or None,
        "stop_in_thought": sampling.stop_in_thought or None,
        "thinking": sampling.thinking,
        "reasoning_effort": sampling.reasoning_effort,
        "chat_template_kwargs": template_kwargs(sampling) or None,
        "separate_reasoning": False if chat else None,
    }
    return {name: value for name, value in fields.items() if value is not None}


def stops_to_send(profile: Profile, sampling: Sampling, *, may_think: bool) -> tuple[str, ...]:
    """The stop strings that the server can match. It would match a user's in a thought too."""
    stops = split_stops(sampling)[0] if may_think and not profile.native else sampling.stop
    return stops if profile.stop_fields is not None and len(stops) <= (profile.max_stop_strings or len(stops)) else ()
