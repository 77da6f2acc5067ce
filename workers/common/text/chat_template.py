"""Applies a model's chat template, and prevents special-token injection from the messages.

Special tokens that appear in a message's text are escaped before rendering and tokenized as plain text. Only the
template itself can then produce one.
"""

import json
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

from scaffolding.errors import PromptError
from scaffolding.reasoning.formats import FORMATS
from scaffolding.reasoning.parser import parse_turn
from scaffolding.types.image import Image
from scaffolding.types.prompt import Message, ToolSpec, tool_json
from scaffolding.workers.common.tool_calls.fields import with_tool_fields

ESCAPE = "\U0010fffe"  # A Unicode noncharacter. It goes after the first character of a special token's text.
_THOUGHT_FIELDS = "reasoning_content", "reasoning", "thinking"  # Templates read an earlier thought from one of these.
_MODELS_TAG = re.compile(
    "|".join(re.escape(tag) for each in FORMATS if not each.prompted for tag in each.tags), re.IGNORECASE
)


def render_chat(
    hf_tokenizer: Any,
    messages: Iterable[Message],
    *,
    add_generation_prompt: bool,
    tools: Sequence[ToolSpec] = (),
    escaped: bool = False,
    processor: Any = None,
    variables: str | None = None,
    split_thoughts: bool = False,
) -> str:
    """Render the messages as text. If `escaped`, the result must be tokenized with `encode_escaped`.

    Pass a vision-language model's `processor` to use its template, which writes a placeholder for each image.
    `variables` come from `Thinking.variables`. With `split_thoughts`, an assistant message's thought is given in a
    field of its own, so that the template decides whether the model sees it.
    """
    from jinja2 import TemplateError

    try:
        to_dict = _to_multimodal_dict if processor else _to_dict
        chat = []
        for message, fields in with_tool_fields(messages):
            shown, thought = without_thought(message) if split_thoughts else (message, {})
            chat.append(to_dict(shown) | thought | fields)
        given: list[Any] = [chat, list(map(tool_json, tools)) or None, json.loads(variables or "{}")]
        chat, offered, options = _escape_all(hf_tokenizer, given) if escaped else given
        options |= {"tools": offered, "add_generation_prompt": add_generation_prompt}
        return str((processor or hf_tokenizer).apply_chat_template(chat, tokenize=False, **options))
    except RecursionError:
        raise PromptError("A tool's parameters, or a call's arguments, are nested too deeply.") from None
    except TemplateError as error:
        given_too = " or chat_template_kwargs" if variables else ""
        raise PromptError(f"The model's chat template refuses these messages{given_too}: {error}") from error
    except (TypeError, ValueError, ArithmeticError) as error:
        if variables is None:
            raise
        raise PromptError(f"The model's chat template fails on these chat_template_kwargs: {error}") from error


def without_thought(message: Message) -> tuple[Message, dict[str, str]]:
    """The message with only its final text, and the fields in which a template expects its thought.

    Tags that only a prompt asks for, such as <reasoning>, stay: a few-shot example is there to show them.
    """
    if message.role != "assistant" or not _MODELS_TAG.search(message.content):
        return message, {}
    turn = parse_turn(message.content)
    fields = dict.fromkeys(_THOUGHT_FIELDS, turn.thought) if turn.thought else {}
    return message.model_copy(update={"content": turn.final}), fields


def _to_dict(message: Message) -> dict[str, Any]:
    return {"role": message.role, "content": message.content}


def _to_multimodal_dict(message: Message) -> dict[str, Any]:
    return _to_dict(message) | {"content": list(map(template_part, message.parts or ("",)))}


def template_part(part: str | Image) -> dict[str, str]:
    """Convert one content part to the form that a vision-language model's chat template takes."""
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}


def _escape_all(hf_tokenizer: Any, value: Any) -> Any:
    if isinstance(value, dict):
        return {
            escape_special_tokens(hf_tokenizer, key): _escape_all(hf_tokenizer, each) for key, each in value.items()
        }
    if isinstance(value, list):
        return [_escape_all(hf_tokenizer, each) for each in value]
    return escape_special_tokens(hf_tokenizer, value) if isinstance(value, str) else value


def encode_chat(hf_tokenizer: Any, messages: Sequence[Message], *, add_generation_prompt: bool) -> list[int]:
    """Render and tokenize the messages. A special token in a message stays plain text, so it cannot forge a turn."""
    text = render_chat(hf_tokenizer, messages, add_generation_prompt=add_generation_prompt, escaped=True)
    return encode_escaped(hf_tokenizer, text)


def escape_special_tokens(hf_tokenizer: Any, text: str) -> str:
    """Insert `ESCAPE` into every special token in `text`, so that the tokenizer does not match it."""
    return special_tokens(hf_tokenizer).sub(lambda match: match[0][0] + ESCAPE + match[0][1:], text)


def encode_escaped(hf_tokenizer: Any, text: str) -> list[int]:
    """Tokenize `text`. Intact special tokens get their ids, and escaped ones are restored as plain text."""
    check_unicode(text)
    encode = partial(hf_tokenizer.encode, add_special_tokens=False, verbose=False)
    if ESCAPE not in text:
        return list(encode(text))
    parts = special_tokens(hf_tokenizer).split(text)  # Even indices hold text, and odd ones special tokens.
    return [
        token
        for index, part in enumerate(parts)
        for token in encode(part.replace(ESCAPE, ""), split_special_tokens=index % 2 == 0)
    ]


@lru_cache(maxsize=16)
def special_tokens(hf_tokenizer: Any) -> re.Pattern[str]:
    """A pattern that captures any of the tokenizer's special tokens, preferring the longest."""
    texts = [token.content for token in hf_tokenizer.added_tokens_decoder.values() if token.special]
    return re.compile(f"({'|'.join(map(re.escape, sorted(texts, key=len, reverse=True))) or '(?!)'})")


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PromptError(f"The text is not valid Unicode at character {error.start}: save it as UTF-8.") from None
