"""Encodes a multi-turn chat, with its tools, tool calls and tool results, into prompt tokens."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

from scaffolding.types.prompt import Message, Prompt, ToolCall, ToolSpec, tool_json
from scaffolding.workers.common import chat_template
from scaffolding.workers.common.tool_parser import END_THINK, THINK, ToolCallFormat, format_calls

# These are Unicode noncharacters, like `chat_template.ESCAPE`, so ordinary text does not contain them.
_TURN_PLACEHOLDER = "\U0010ffff"  # Rendered in place of an assistant turn whose token ids are reused.
_TOKEN_BREAK = "\U000fffff"  # The text is tokenized separately on each side of it.

_TOOLS_PROMPT = """You can call these tools, given as one JSON object a line:
<tools>
{tools}
</tools>

To call one, write its name and its arguments as JSON, like this:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
Its result will come back in <tool_response> tags."""

_PROBE_QUESTION = Message(role="user", content="Why?")


class ChatFormat:
    """Encodes chats with one model's chat template.

    Templates do not declare how they treat tools, system messages or earlier turns, so each property is detected on
    first use by rendering a small probe chat.
    """

    def __init__(self, hf_tokenizer: Any) -> None:
        self._hf_tokenizer = hf_tokenizer

    @property
    def dialect(self) -> ToolCallFormat:
        """The tool-call format. A template with no format that we can parse is prompted to use the Hermes one."""
        return self._native_dialect or "hermes"

    @cached_property
    def opens_reasoning(self) -> bool:
        """Whether the generation prompt ends with `<think>`, so that the model's turn starts inside its reasoning."""
        return self._try_render([_PROBE_QUESTION]).rstrip().endswith(THINK)

    def encode(self, prompt: Prompt, tokens_of: Callable[[Message], Sequence[int] | None]) -> list[int]:
        """Return the prompt's token ids, reusing the sampled ids of earlier turns where `tokens_of` has them.

        Tokenizing a turn's text again may give different ids from those that were sampled, and miss the prefix cache.
        So such turns are rendered as placeholders, and their ids are spliced in.
        """
        messages = prompt.messages or ()
        known = {at: ids for at, message in enumerate(messages) if (ids := tokens_of(message))}
        if known and (padding := self._turn_padding) is not None:
            if reasoned := [at for at in known if END_THINK in messages[at].content]:
                # Some templates drop the reasoning of earlier turns, to match how the model was trained. That matters
                # more than a cache hit, so the ids of such a turn are not reused.
                whole = self._render(messages, prompt.tools)
                for at in reasoned:
                    thought = messages[at].content.partition(END_THINK)[0].rpartition(THINK)[2].strip()
                    if not thought or thought not in whole:
                        del known[at]
            with_placeholders = [_placeholder_turn() if at in known else message for at, message in enumerate(messages)]
            first, *others = self._render(with_placeholders, prompt.tools).split(padding + _TURN_PLACEHOLDER)
            if len(others) == len(known):
                tokens = self._encode(first)
                for turn, after in zip(known.values(), others, strict=True):
                    tokens += [*turn, *self._encode(after)]
                return tokens
        return self._encode(self._render(messages, prompt.tools))

    def _encode(self, text: str) -> list[int]:
        return [
            token
            for part in text.split(_TOKEN_BREAK)
            for token in chat_template.encode_escaped(self._hf_tokenizer, part)
        ]

    def _render(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> str:
        if tools or any(message.tool_calls or message.role == "tool" for message in messages):
            messages = [self._escape_tags(message) for message in messages]
            if self._native_dialect:
                messages = [m if self._template_can_render(m) else self._with_calls_as_text(m) for m in messages]
            else:
                messages, tools = self._as_plain_chat(messages, tools), ()
        return chat_template.render_chat(
            self._hf_tokenizer, messages, add_generation_prompt=True, tools=tools, escaped=True
        )

    def _escape_tags(self, message: Message) -> Message:
        """Keep text in a tool result from being tokenized as a tag such as `<tool_call>`.

        Qwen's tags are added tokens that are not marked special, so `escape_special_tokens` does not cover them.
        """
        if message.role != "tool":
            return message
        content = self._tag_pattern.sub(lambda tag: tag[0][0] + _TOKEN_BREAK + tag[0][1:], message.content)
        return message.model_copy(update={"content": content})

    def _template_can_render(self, message: Message) -> bool:
        """Whether the template can render this message's tool calls without losing anything.

        Llama's template takes one call a turn and drops the text beside it. No template takes malformed JSON.
        """
        calls = message.tool_calls
        if self.dialect == "llama" and calls and (len(calls) > 1 or message.content.strip()):
            return False
        return all(isinstance(chat_template.parsed_arguments(call), dict) for call in calls)

    def _with_calls_as_text(self, message: Message) -> Message:
        if not message.tool_calls:
            return message
        parts = message.content.rstrip(), format_calls(message.tool_calls, self.dialect)
        return Message(role=message.role, content="\n".join(filter(None, parts)))

    def _as_plain_chat(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> list[Message]:
        """Write tools, calls and results as Hermes-format text, for a template without usable tool support."""
        chat: list[Message] = []
        for are_results, group in groupby(messages, lambda message: message.role == "tool"):
            if are_results:
                results = (f"<tool_response>\n{message.content}\n</tool_response>" for message in group)
                chat.append(Message(role="user", content="\n".join(results)))
            else:
                chat += map(self._with_calls_as_text, group)
        if not tools:
            return chat
        tools_prompt = _TOOLS_PROMPT.format(
            tools="\n".join(json.dumps(tool_json(tool), ensure_ascii=False) for tool in tools)
        )
        first, *others = chat
        if first.role == "system":
            return [Message(role="system", content=f"{first.content}\n\n{tools_prompt}"), *others]
        if self._supports_system_role:
            return [Message(role="system", content=tools_prompt), *chat]
        return [Message(role=first.role, content=f"{tools_prompt}\n\n{first.content}"), *others]

    @cached_property
    def _native_dialect(self) -> ToolCallFormat | None:
        """The template's own tool-call format, or None if it ignores tools or results, or we cannot parse its calls."""
        call = ToolCall(id="123456789", name="probe", arguments='{"x": 1}')
        result = Message(role="tool", content="The result.", tool_call_id=call.id)
        chat = [_PROBE_QUESTION, Message(role="assistant", content="", tool_calls=(call,)), result]
        text = self._try_render(chat, tools=[ToolSpec("probe", "The purpose.")])
        if "The purpose." not in text or result.content not in text:
            return None
        without_spaces = "".join(text.split())
        dialects: tuple[ToolCallFormat, ...] = "hermes", "llama"
        return next((each for each in dialects if "".join(format_calls([call], each).split()) in without_spaces), None)

    @cached_property
    def _supports_system_role(self) -> bool:
        return "The rule." in self._try_render([Message(role="system", content="The rule."), _PROBE_QUESTION])

    @cached_property
    def _turn_padding(self) -> str | None:
        """The whitespace that the template puts before an earlier assistant turn, which the sampled ids replace.

        None means that sampled ids cannot be reused with this template. Either it opens an earlier turn differently
        from the generation prompt, or it follows the turn with ordinary text, which might be tokenized differently when
        it is split off.
        """
        opening = self._try_render([_PROBE_QUESTION])
        two_turns = self._try_render([_PROBE_QUESTION, _placeholder_turn(), _PROBE_QUESTION])
        before, found, after = two_turns.partition(_TURN_PLACEHOLDER)
        padding = before.removeprefix(opening)
        ends_with_special_token = chat_template.special_tokens(self._hf_tokenizer).match(after)
        return padding if found and not padding.strip() and ends_with_special_token else None

    @cached_property
    def _tag_pattern(self) -> re.Pattern[str]:
        added = self._hf_tokenizer.added_tokens_decoder.values()
        tags = [token.content for token in added if not token.special and re.fullmatch("<.+>", token.content)]
        return re.compile("|".join(map(re.escape, tags)) or "(?!)")

    def _try_render(self, messages: Sequence[Message], tools: Sequence[ToolSpec] = ()) -> str:
        try:
            return chat_template.render_chat(self._hf_tokenizer, messages, add_generation_prompt=True, tools=tools)
        except Exception:  # A template is arbitrary Jinja code, so unexpected input can raise any error.
            return ""


def _placeholder_turn() -> Message:
    return Message(role="assistant", content=_TURN_PLACEHOLDER)
