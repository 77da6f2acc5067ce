"""Rewrites a chat's tools, calls and results for a template that cannot render them as they are."""

import hashlib
import json
import re
from collections.abc import Sequence
from itertools import groupby

from scaffolding.reasoning.formats import HARMONY
from scaffolding.reasoning.parser import parse_turn
from scaffolding.types.prompt import Message, ToolCall, ToolSpec, tool_json
from scaffolding.workers.common.tool_calls.call_format import CallFormat
from scaffolding.workers.common.tool_calls.fields import parsed_arguments, take_answered
from scaffolding.workers.common.tool_calls.formats.hermes import HERMES

NINE_CHARACTER_ID = re.compile("[A-Za-z0-9]{9}")  # the only ids that Mistral's templates take

_TOOLS_PROMPT = """You can call these tools, given as one JSON object a line:
<tools>
{tools}
</tools>

To call one, write its name and its arguments as JSON, like this:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
Its result will come back in <tool_response> tags."""


def as_plain_chat(messages: Sequence[Message], tools: Sequence[ToolSpec], *, has_system_role: bool) -> list[Message]:
    """Write tools, calls and results as Hermes-format text, for a template without usable tool support."""
    chat: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            results = (f"<tool_response>\n{message.content}\n</tool_response>" for message in group)
            chat.append(Message(role="user", content="\n".join(results)))
        else:
            chat += [with_calls_as_text(message, HERMES) for message in group]
    if not tools:
        return chat
    tools_prompt = _TOOLS_PROMPT.format(
        tools="\n".join(json.dumps(tool_json(tool), ensure_ascii=False) for tool in tools)
    )
    first, *others = chat
    if first.role == "system":
        return [Message(role="system", content=f"{first.content}\n\n{tools_prompt}"), *others]
    if has_system_role:
        return [Message(role="system", content=tools_prompt), *chat]
    return [Message(role=first.role, content=f"{tools_prompt}\n\n{first.content}"), *others]


def with_calls_as_text(message: Message, call_format: CallFormat) -> Message:
    """Write calls that are JSON objects as the model would. Arguments are copied even if they are malformed."""
    if not message.tool_calls:
        return message
    calls = [
        call_format.write(json.dumps(call.name, ensure_ascii=False)[1:-1], call.arguments)
        for call in message.tool_calls
    ]
    parts = message.content.rstrip(), (call_format.separator or "; ").join(calls)
    return Message(role=message.role, content="\n".join(filter(None, parts)))


def has_object_arguments(call: ToolCall) -> bool:
    return isinstance(parsed_arguments(call), dict)


def with_object_arguments(message: Message) -> Message:
    """Templates take only a JSON object, so anything else becomes the one string in an object."""

    def wrapped(call: ToolCall) -> ToolCall:
        members = {"malformed_arguments": call.arguments} if call.arguments.strip() else {}
        return call.model_copy(update={"arguments": json.dumps(members, ensure_ascii=False)})

    calls = tuple(call if has_object_arguments(call) else wrapped(call) for call in message.tool_calls)
    return message.model_copy(update={"tool_calls": calls})


def with_matching_ids(messages: Sequence[Message]) -> list[Message]:
    """Give each call an id of nine characters, and each result that of its call, where they have others or none."""
    chat: list[Message] = []
    unanswered: list[ToolCall] = []
    ids: dict[ToolCall, list[str]] = {}  # A turn may make the same call twice.
    for at, message in enumerate(messages):
        update: dict[str, object] = {}
        if message.tool_calls:
            unanswered, ids, renamed = list(message.tool_calls), {}, []
            for index, call in enumerate(unanswered):
                renamed.append(call.model_copy(update={"id": _short_id(call.id, at, index)}))
                ids.setdefault(call, []).append(renamed[-1].id)
            update["tool_calls"] = tuple(renamed)
        elif message.role == "tool":
            answered = take_answered(unanswered, message)
            update["tool_call_id"] = ids[answered].pop(0) if answered else _short_id(message.tool_call_id or "", at)
        chat.append(message.model_copy(update=update))
    return chat


def _short_id(given: str, *place: int) -> str:
    return given if NINE_CHARACTER_ID.fullmatch(given) else hashlib.blake2b(str(place).encode()).hexdigest()[:9]


def with_last_preamble_as_thought(messages: list[Message]) -> list[Message]:
    """If the chat ends with results, move the text beside their calls into that turn's thought."""
    at = max((at for at, message in enumerate(messages) if message.role != "tool"), default=0)
    if at == len(messages) - 1 or not (turn := messages[at]).tool_calls:
        return messages
    return [*messages[:at], turn.model_copy(update={"content": _all_as_thought(turn.content)}), *messages[at + 1 :]]


def _all_as_thought(content: str) -> str:
    """Any format's tags will do, since a template gets the thought without them."""
    turn = parse_turn(content)
    text = "\n\n".join(filter(None, (turn.thought, turn.final.strip())))
    return text and HARMONY.opener + text + HARMONY.closer


def as_harmony_messages(messages: Sequence[Message]) -> list[Message]:
    """gpt-oss's template shows one call a message, and takes a result to answer the message just before it."""
    chat: list[Message] = []
    unanswered: list[ToolCall] = []
    thought = ""  # It goes with the first of a turn's calls.

    def add_call(call: ToolCall) -> None:
        nonlocal thought
        chat.append(Message(role="assistant", content=thought, tool_calls=(call,)))
        thought = ""

    for message in (*messages, None):
        if message and message.role == "tool":
            if call := take_answered(unanswered, message):
                add_call(call)
        else:
            for call in unanswered:
                add_call(call)
            unanswered = list(message.tool_calls) if message else []
        if message and message.tool_calls:
            # The template shows a preamble as a thought, and refuses a message that has both.
            thought = _all_as_thought(message.content)
        elif message:
            chat.append(message)
    return chat
