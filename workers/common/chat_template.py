"""Messages through a model's chat template, and text into tokens that only the template may make special."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

from scaffolding.errors import PromptError
from scaffolding.types.image import Image
from scaffolding.types.prompt import Message, ToolCall, ToolSpec, tool_json

GUARD = "\U0010fffe"  # Unicode sets this code point aside for a program's own use


def render_chat(
    tokenizer: Any,
    messages: Iterable[Message],
    *,
    add_generation_prompt: bool,
    tools: Sequence[ToolSpec] = (),
    guarded: bool = False,
    processor: Any = None,
) -> str:
    """If `guarded`, the text is for `encode_guarded`, and only the template's own words spell special tokens.

    A vision-language model's `processor` has the template that writes a placeholder for each image.
    """
    from jinja2 import TemplateError

    try:
        given = [list(map(_in_parts if processor else _for_template, messages)), list(map(tool_json, tools)) or None]
        chat, offered = _all_guarded(tokenizer, given) if guarded else given
        options = {"tools": offered, "add_generation_prompt": add_generation_prompt}
        return str((processor or tokenizer).apply_chat_template(chat, tokenize=False, **options))
    except RecursionError:
        raise PromptError("A tool's parameters, or a call's arguments, are nested too deeply.") from None
    except TemplateError as error:
        raise PromptError(f"The model's chat template refuses these messages: {error}") from error


def parsed_arguments(call: ToolCall) -> object:
    """Templates take an object, and serialise it themselves. What is not one stays text."""
    try:
        arguments = json.loads(call.arguments)
        json.dumps(arguments, ensure_ascii=False).encode()  # an escape may have spelled half a surrogate pair
    except (ValueError, RecursionError):
        return call.arguments
    return arguments if isinstance(arguments, dict) else call.arguments


def _for_template(message: Message) -> dict[str, Any]:
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.tool_calls:
        fields["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": parsed_arguments(call)}}
            for call in message.tool_calls
        ]
    if message.tool_call_id is not None:
        fields["tool_call_id"] = message.tool_call_id
    return fields


def _in_parts(message: Message) -> dict[str, Any]:
    return _for_template(message) | {"content": list(map(template_part, message.parts or ("",)))}


def template_part(part: str | Image) -> dict[str, str]:
    """As a vision-language model's chat template takes it."""
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}


def _all_guarded(tokenizer: Any, value: Any) -> Any:
    if isinstance(value, dict):
        return {guard(tokenizer, key): _all_guarded(tokenizer, each) for key, each in value.items()}
    if isinstance(value, list):
        return [_all_guarded(tokenizer, each) for each in value]
    return guard(tokenizer, value) if isinstance(value, str) else value


def encode_chat(tokenizer: Any, messages: Sequence[Message], *, add_generation_prompt: bool) -> list[int]:
    """Only the template writes special tokens. A message that spells one out is text, and cannot forge a turn."""
    text = render_chat(tokenizer, messages, add_generation_prompt=add_generation_prompt, guarded=True)
    return encode_guarded(tokenizer, text)


def guard(tokenizer: Any, text: str) -> str:
    """Break up the special tokens that `text` spells, in a way that `encode_guarded` undoes."""
    return special_tokens(tokenizer).sub(lambda match: match[0][0] + GUARD + match[0][1:], text)


def encode_guarded(tokenizer: Any, text: str) -> list[int]:
    check_unicode(text)
    encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    if GUARD not in text:
        return list(encode(text))
    parts = special_tokens(tokenizer).split(text)  # text, special token, text, ...
    return [
        token
        for index, part in enumerate(parts)
        for token in encode(part.replace(GUARD, ""), split_special_tokens=index % 2 == 0)
    ]


@lru_cache(maxsize=16)
def special_tokens(tokenizer: Any) -> re.Pattern[str]:
    spellings = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return re.compile(f"({'|'.join(map(re.escape, sorted(spellings, key=len, reverse=True))) or '(?!)'})")


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PromptError(f"The text is not valid Unicode at character {error.start}: save it as UTF-8.") from None
