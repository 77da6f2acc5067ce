"""What one model's chat template does with tools, tool calls and tool results."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from scaffolding.errors import PromptError
from scaffolding.types.prompt import Message, ToolCall, ToolSpec
from scaffolding.workers.common.tool_calls import history
from scaffolding.workers.common.tool_calls.call_format import CallFormat, TaggedArguments
from scaffolding.workers.common.tool_calls.fields import parsed_arguments
from scaffolding.workers.common.tool_calls.formats.gemma import GEMMA
from scaffolding.workers.common.tool_calls.formats.glm import GLM, GLM_4_5
from scaffolding.workers.common.tool_calls.formats.harmony import HARMONY_CALLS
from scaffolding.workers.common.tool_calls.formats.hermes import HERMES
from scaffolding.workers.common.tool_calls.formats.llama import LLAMA
from scaffolding.workers.common.tool_calls.formats.mistral import MISTRAL, MISTRAL_7B, MISTRAL_NEMO
from scaffolding.workers.common.tool_calls.formats.qwen_coder import QWEN_CODER
from scaffolding.workers.common.tool_calls.parser import SPECIAL, ToolCallParser
from scaffolding.workers.common.tool_calls.schemas import JSON_TYPES

CALL_FORMATS = HERMES, LLAMA, QWEN_CODER, GLM, GLM_4_5, HARMONY_CALLS, GEMMA, MISTRAL, MISTRAL_NEMO, MISTRAL_7B
TOKEN_BREAK = "\U000fffff"  # The text is tokenized separately on each side of it.

_PROBE_TOOL = ToolSpec("probe", "The purpose.")
_PROBE_CALL = ToolCall(id="123456789", name=_PROBE_TOOL.name, arguments='{"x": 1}')
_PROBE_QUESTION = Message(role="user", content="Why?")
_PROBE_RESULT = Message(role="tool", content="The result.", tool_call_id=_PROBE_CALL.id)


class ToolTemplate:
    """`try_render(messages, tools)` renders a probe chat with a generation prompt, or returns "" if it is refused."""

    def __init__(self, hf_tokenizer: Any, try_render: Callable[[Sequence[Message], Sequence[ToolSpec]], str]) -> None:
        self._hf_tokenizer = hf_tokenizer
        self._try_render = try_render

    @property
    def format(self) -> CallFormat:
        """The format of the model's calls. A template with none that we read is prompted to use the Hermes one."""
        return self.native_format or HERMES

    @cached_property
    def native_format(self) -> CallFormat | None:
        """The template's own format, or None if it ignores tools or results, or we cannot read its calls."""
        text = self._probe
        if _PROBE_TOOL.description not in text or _PROBE_RESULT.content not in text:
            return None
        written = [(call, each) for each in CALL_FORMATS for call in _probe_calls(each)]
        without_spaces = "".join(text.split())
        # Some formats differ only in their whitespace, and some templates have their own.
        matches = [(call in text, each) for call, each in written if "".join(call.split()) in without_spaces]
        return max(matches, key=lambda match: match[0])[1] if matches else None

    def prepare(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec]
    ) -> tuple[Sequence[Message], Sequence[ToolSpec]]:
        """Rewrite a chat so that the template can render it. The rendered text may then hold `TOKEN_BREAK`."""
        if not (tools or any(message.tool_calls or message.role == "tool" for message in messages)):
            return messages, tools
        try:
            messages, tools = list(map(self._escape_message, messages)), list(map(self._escape_tool, tools))
        except RecursionError:
            raise PromptError("A tool's parameters, or a call's arguments, are nested too deeply.") from None
        if (native := self.native_format) is None:
            return history.as_plain_chat(messages, tools, has_system_role=self._supports_system_role), ()
        if native in (HERMES, LLAMA):
            return [m if self._can_render(m) else history.with_calls_as_text(m, native) for m in messages], tools
        messages = history.with_matching_ids(list(map(history.with_object_arguments, messages)))
        if native is HARMONY_CALLS:
            return history.as_harmony_messages(messages), tools
        return history.with_last_preamble_as_thought(messages) if self._preamble_ends_turn else messages, tools

    def mark(self, pieces: list[bytes]) -> list[bytes]:
        """A copy of each token's bytes for the parser, which must see the markers even if they are special tokens."""
        marked, markers = pieces.copy(), self.format.markers
        for token, added in self._hf_tokenizer.added_tokens_decoder.items():
            if added.content in markers and token < len(marked) and not marked[token]:
                marked[token] = SPECIAL + added.content.encode()
        return marked

    def reads_as(self, data: bytes, message: Message) -> bool:
        """Whether a turn, decoded with the marked pieces, can stand for `message`: it has its content and its calls."""
        calls = message.tool_calls
        if not self._results_follow_any_turn or not data.rstrip().endswith(self.format.after_calls.encode()):
            return False
        parser = ToolCallParser(self.format, {call.name: _schema_of(call) for call in calls})
        text = (parser.push(data) + parser.flush()).decode(errors="replace")
        if text != message.content or parser.awaits_results or len(read := parser.calls()) != len(calls):
            return False
        # A result may cite its call's id, so the model must see that id in the call.
        keeps_ids = _PROBE_CALL.id in self._probe and bool(self.format.id_layout)
        return all(
            (ours.name, ours.arguments) == (theirs.name, theirs.arguments) and (ours.id == theirs.id or not keeps_ids)
            for ours, theirs in zip(read, calls, strict=True)
        )

    def _can_render(self, message: Message) -> bool:
        """Whether the template can render this message's tool calls without losing anything.

        Llama's template takes one call a turn and drops the text beside it. No template takes malformed JSON.
        """
        calls = message.tool_calls
        if self.format is LLAMA and calls and (len(calls) > 1 or message.content.strip()):
            return False
        return all(map(history.has_object_arguments, calls))

    def _escape_message(self, message: Message) -> Message:
        if message.role == "tool":
            return message.model_copy(update={"content": self._escape(message.content)})
        calls = [
            call.model_copy(update={"name": self._escape(call.name), "arguments": self._escape_json(call.arguments)})
            for call in message.tool_calls
        ]
        return message.model_copy(update={"tool_calls": tuple(calls)}) if calls else message

    def _escape_tool(self, tool: ToolSpec) -> ToolSpec:
        escaped = {"description": self._escape(tool.description), "parameters": self._escape_json(tool.parameters)}
        return tool.model_copy(update=escaped)

    def _escape_json(self, text: str) -> str:
        """JSON may spell a tag with escapes of its own, which the template would undo."""
        value = parsed_arguments(ToolCall(name="", arguments=text))
        escaped = self._escape(value)
        return (
            escaped
            if isinstance(escaped, str)
            else text
            if escaped == value
            else json.dumps(escaped, ensure_ascii=False)
        )

    def _escape(self, value: Any) -> Any:
        """Keep the text in a JSON value from being tokenized as a tag such as `<tool_call>`.

        Many models' tags are added tokens that are not marked special, so `escape_special_tokens` does not cover them.
        """
        if isinstance(value, dict):
            return {self._escape(key): self._escape(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self._escape, value))
        return self._tag_start.sub(rf"\g<0>{TOKEN_BREAK}", value) if isinstance(value, str) else value

    @cached_property
    def _probe(self) -> str:
        turn = Message(role="assistant", content="", tool_calls=(_PROBE_CALL,))
        return self._try_render([_PROBE_QUESTION, turn, _PROBE_RESULT], [_PROBE_TOOL])

    @cached_property
    def _results_follow_any_turn(self) -> bool:
        """Whether a result is rendered the same if the turn before it is only text, as one whose ids are reused is."""
        if self.native_format is None:
            return True
        turn = Message(role="assistant", content="The turn.")
        _, found, after = self._try_render([_PROBE_QUESTION, turn, _PROBE_RESULT], [_PROBE_TOOL]).partition(
            turn.content
        )
        return bool(found) and _PROBE_RESULT.content in after and self._probe.endswith(after)

    @cached_property
    def _preamble_ends_turn(self) -> bool:
        """Gemma 4's template puts the text beside a call after the result, ends the turn, and opens no other."""
        turn = Message(role="assistant", content="The turn.", tool_calls=(_PROBE_CALL,))
        text = self._try_render([_PROBE_QUESTION, turn, _PROBE_RESULT], [_PROBE_TOOL])
        return turn.content in text.partition(_PROBE_RESULT.content)[2]

    @cached_property
    def _supports_system_role(self) -> bool:
        return "The rule." in self._try_render([Message(role="system", content="The rule."), _PROBE_QUESTION], ())

    @cached_property
    def _tag_start(self) -> re.Pattern[str]:
        """A pattern for the first character of each added token that looks like a tag."""
        added = self._hf_tokenizer.added_tokens_decoder.values()
        tags = [
            token.content for token in added if not token.special and re.fullmatch(r"[<\[◁].+[>\]▷=]", token.content)
        ]
        return re.compile("|".join(f"{re.escape(tag[0])}(?={re.escape(tag[1:])})" for tag in tags) or "(?!)")


def _probe_calls(call_format: CallFormat) -> list[str]:
    """The probe's call as a template with this format writes it, without and with its id."""
    syntax = call_format.arguments
    if isinstance(syntax, TaggedArguments):
        arguments = f"{syntax.before_key}x{syntax.before_value}1{syntax.after_value}"
    else:
        arguments = _PROBE_CALL.arguments if syntax is None else "{x:1}"
    calls = (call_format.write(_PROBE_CALL.name, arguments, call_id) for call_id in ("", _PROBE_CALL.id))
    return [call_format.before_calls + call for call in calls]


def _schema_of(call: ToolCall) -> dict[str, Any]:
    """A schema under which bare text is read as the types that `call`'s arguments have."""
    arguments = parsed_arguments(call)
    members = arguments.items() if isinstance(arguments, dict) else ()
    return {"properties": {key: {"type": JSON_TYPES[type(value)]} for key, value in members}}
