"""What one model's chat template does with tools, tool calls and tool results."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

from scaffolding.types.prompt import Message, ToolCall, ToolSpec, tool_json
from scaffolding.workers.common.tool_calls.fields import parsed_arguments
from scaffolding.workers.common.tool_calls.parser import MARKERS, SPECIAL, ToolCallFormat, ToolCallParser, format_calls

TOKEN_BREAK = "\U000fffff"  # The text is tokenized separately on each side of it.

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


class ToolTemplate:
    """`try_render(messages, tools)` renders a probe chat with a generation prompt, or returns "" if it is refused."""

    def __init__(self, hf_tokenizer: Any, try_render: Callable[[Sequence[Message], Sequence[ToolSpec]], str]) -> None:
        self._hf_tokenizer = hf_tokenizer
        self._try_render = try_render

    @property
    def dialect(self) -> ToolCallFormat:
        """The tool-call format. A template with no format that we can parse is prompted to use the Hermes one."""
        return self._native_dialect or "hermes"

    def prepare(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec]
    ) -> tuple[Sequence[Message], Sequence[ToolSpec]]:
        """Rewrite a chat so that the template can render it. The rendered text may then hold `TOKEN_BREAK`."""
        if tools or any(message.tool_calls or message.role == "tool" for message in messages):
            messages = [self._escape_tags(message) for message in messages]
            if self._native_dialect:
                messages = [m if self._template_can_render(m) else self._with_calls_as_text(m) for m in messages]
            else:
                messages, tools = self._as_plain_chat(messages, tools), ()
        return messages, tools

    def mark(self, pieces: list[bytes]) -> list[bytes]:
        """A copy of each token's bytes for the parser, which must see the markers even if they are special tokens."""
        marked = pieces.copy()
        for token, added in self._hf_tokenizer.added_tokens_decoder.items():
            if added.content in MARKERS and token < len(marked) and not marked[token]:
                marked[token] = SPECIAL + added.content.encode()
        return marked

    def reads_as(self, data: bytes, message: Message) -> bool:
        """Whether a turn, decoded with the marked pieces, has exactly the content and the calls of `message`."""
        parser = ToolCallParser(self.dialect)
        text = (parser.push(data) + parser.flush()).decode(errors="replace")
        calls = [call.model_copy(update={"id": ""}) for call in message.tool_calls]
        return text == message.content and parser.calls() == calls

    def _escape_tags(self, message: Message) -> Message:
        """Keep text in a tool result from being tokenized as a tag such as `<tool_call>`.

        Qwen's tags are added tokens that are not marked special, so `escape_special_tokens` does not cover them.
        """
        if message.role != "tool":
            return message
        content = self._tag_pattern.sub(lambda tag: tag[0][0] + TOKEN_BREAK + tag[0][1:], message.content)
        return message.model_copy(update={"content": content})

    def _template_can_render(self, message: Message) -> bool:
        """Whether the template can render this message's tool calls without losing anything.

        Llama's template takes one call a turn and drops the text beside it. No template takes malformed JSON.
        """
        calls = message.tool_calls
        if self.dialect == "llama" and calls and (len(calls) > 1 or message.content.strip()):
            return False
        return all(isinstance(parsed_arguments(call), dict) for call in calls)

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
        text = self._try_render(chat, [ToolSpec("probe", "The purpose.")])
        if "The purpose." not in text or result.content not in text:
            return None
        without_spaces = "".join(text.split())
        dialects: tuple[ToolCallFormat, ...] = "hermes", "llama"
        return next((each for each in dialects if "".join(format_calls([call], each).split()) in without_spaces), None)

    @cached_property
    def _supports_system_role(self) -> bool:
        return "The rule." in self._try_render([Message(role="system", content="The rule."), _PROBE_QUESTION], ())

    @cached_property
    def _tag_pattern(self) -> re.Pattern[str]:
        added = self._hf_tokenizer.added_tokens_decoder.values()
        tags = [token.content for token in added if not token.special and re.fullmatch("<.+>", token.content)]
        return re.compile("|".join(map(re.escape, tags)) or "(?!)")
