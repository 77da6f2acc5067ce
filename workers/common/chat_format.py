"""A conversation with tools, and with the model's own earlier turns, as tokens."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

from scaffolding.types.prompt import Message, Prompt, ToolCall, ToolSpec, tool_json
from scaffolding.workers.common import chat_template
from scaffolding.workers.common.tool_parser import END_THINK, THINK, Dialect, written

# Unicode sets these aside for a program's own use, like `templates.GUARD`.
_TURN = "\U0010ffff"  # stands in for a turn whose tokens are known
_BREAK = "\U000fffff"  # no token may span it

_OFFER = """You can call these tools, given as one JSON object a line:
<tools>
{tools}
</tools>

To call one, write its name and its arguments as JSON, like this:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
Its result will come back in <tool_response> tags."""

_QUESTION = Message(role="user", content="Why?")


class ChatFormat:
    """What a chat template does with tools and earlier turns is found by trying it, on first use."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @property
    def dialect(self) -> Dialect:
        return self._own_dialect or "hermes"

    @cached_property
    def opens_reasoning(self) -> bool:
        """The template itself begins a reasoning block for the model's turn."""
        return self._tried([_QUESTION]).rstrip().endswith(THINK)

    def encode(self, prompt: Prompt, tokens_of: Callable[[Message], Sequence[int] | None]) -> list[int]:
        """Where `tokens_of` knows how the model wrote a turn, those tokens are used, since the cache holds them."""
        messages = prompt.messages or ()
        known = {at: ids for at, message in enumerate(messages) if (ids := tokens_of(message))}
        if known and (gap := self._gap) is not None:
            if reasoned := [at for at in known if END_THINK in messages[at].content]:
                # Some templates leave old reasoning out, as the model was trained. That outweighs a cache hit.
                whole = self._render(messages, prompt.tools)
                for at in reasoned:
                    thought = messages[at].content.partition(END_THINK)[0].rpartition(THINK)[2].strip()
                    if not thought or thought not in whole:
                        del known[at]
            blanked = [_blank() if at in known else message for at, message in enumerate(messages)]
            first, *others = self._render(blanked, prompt.tools).split(gap + _TURN)
            if len(others) == len(known):
                tokens = self._encode(first)
                for turn, after in zip(known.values(), others, strict=True):
                    tokens += [*turn, *self._encode(after)]
                return tokens
        return self._encode(self._render(messages, prompt.tools))

    def _encode(self, text: str) -> list[int]:
        return [token for part in text.split(_BREAK) for token in chat_template.encode_guarded(self._tokenizer, part)]

    def _render(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> str:
        if tools or any(message.tool_calls or message.role == "tool" for message in messages):
            messages = [self._broken_up(message) for message in messages]
            if self._own_dialect:
                messages = [m if self._template_writes(m) else self._with_calls_as_text(m) for m in messages]
            else:
                messages, tools = self._as_plain_chat(messages, tools), ()
        return chat_template.render_chat(
            self._tokenizer, messages, add_generation_prompt=True, tools=tools, guarded=True
        )

    def _broken_up(self, message: Message) -> Message:
        """Qwen's markers are single tokens without being special ones, and a tool's result must not get them either."""
        if message.role != "tool":
            return message
        content = self._tags.sub(lambda tag: tag[0][0] + _BREAK + tag[0][1:], message.content)
        return message.model_copy(update={"content": content})

    def _template_writes(self, message: Message) -> bool:
        """Llama's template takes one call a turn and drops the text beside it, and none takes malformed JSON."""
        calls = message.tool_calls
        if self.dialect == "llama" and calls and (len(calls) > 1 or message.content.strip()):
            return False
        return all(isinstance(chat_template.parsed_arguments(call), dict) for call in calls)

    def _with_calls_as_text(self, message: Message) -> Message:
        if not message.tool_calls:
            return message
        parts = message.content.rstrip(), written(message.tool_calls, self.dialect)
        return Message(role=message.role, content="\n".join(filter(None, parts)))

    def _as_plain_chat(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> list[Message]:
        """The Hermes format, in messages that any template takes."""
        chat: list[Message] = []
        for are_results, group in groupby(messages, lambda message: message.role == "tool"):
            if are_results:
                results = (f"<tool_response>\n{message.content}\n</tool_response>" for message in group)
                chat.append(Message(role="user", content="\n".join(results)))
            else:
                chat += map(self._with_calls_as_text, group)
        if not tools:
            return chat
        offer = _OFFER.format(tools="\n".join(json.dumps(tool_json(tool), ensure_ascii=False) for tool in tools))
        first, *others = chat
        if first.role == "system":
            return [Message(role="system", content=f"{first.content}\n\n{offer}"), *others]
        if self._takes_system:
            return [Message(role="system", content=offer), *chat]
        return [Message(role=first.role, content=f"{offer}\n\n{first.content}"), *others]

    @cached_property
    def _own_dialect(self) -> Dialect | None:
        """None if the template ignores tools or their results, or writes calls in a format that we cannot read."""
        call = ToolCall(id="123456789", name="probe", arguments='{"x": 1}')
        result = Message(role="tool", content="The result.", tool_call_id=call.id)
        chat = [_QUESTION, Message(role="assistant", content="", tool_calls=(call,)), result]
        text = self._tried(chat, tools=[ToolSpec("probe", "The purpose.")])
        if "The purpose." not in text or result.content not in text:
            return None
        squeezed = "".join(text.split())
        dialects: tuple[Dialect, ...] = "hermes", "llama"
        return next((each for each in dialects if "".join(written([call], each).split()) in squeezed), None)

    @cached_property
    def _takes_system(self) -> bool:
        return "The rule." in self._tried([Message(role="system", content="The rule."), _QUESTION])

    @cached_property
    def _gap(self) -> str | None:
        """The space that the template puts before an earlier turn, and that the model's tokens replace.

        None if they cannot stand in for the turn: it then begins otherwise than when it was written, or runs into
        ordinary text, which might not encode the same by itself.
        """
        opening = self._tried([_QUESTION])
        before, found, after = self._tried([_QUESTION, _blank(), _QUESTION]).partition(_TURN)
        gap = before.removeprefix(opening)
        return gap if found and not gap.strip() and chat_template.special_tokens(self._tokenizer).match(after) else None

    @cached_property
    def _tags(self) -> re.Pattern[str]:
        added = self._tokenizer.added_tokens_decoder.values()
        tags = [token.content for token in added if not token.special and re.fullmatch("<.+>", token.content)]
        return re.compile("|".join(map(re.escape, tags)) or "(?!)")

    def _tried(self, messages: Sequence[Message], tools: Sequence[ToolSpec] = ()) -> str:
        try:
            return chat_template.render_chat(self._tokenizer, messages, add_generation_prompt=True, tools=tools)
        except Exception:  # a template is a program, and fails in any way on what it does not expect
            return ""


def _blank() -> Message:
    return Message(role="assistant", content=_TURN)
