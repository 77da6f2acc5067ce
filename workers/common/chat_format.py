"""Encodes a multi-turn chat, with its tools, tool calls and tool results, into prompt tokens."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from scaffolding.reasoning.formats import THINK
from scaffolding.types.prompt import Message, Prompt, ToolSpec
from scaffolding.workers.common import chat_template
from scaffolding.workers.common.tool_calls.template import TOKEN_BREAK, ToolTemplate

# A Unicode noncharacter, like `chat_template.ESCAPE`, so ordinary text does not contain it.
_TURN_PLACEHOLDER = "\U0010ffff"  # Rendered in place of an assistant turn whose token ids are reused.


_PROBE_QUESTION = Message(role="user", content="Why?")


class ChatFormat:
    """Encodes chats with one model's chat template.

    Templates do not declare how they treat tools, system messages or earlier turns, so each property is detected on
    first use by rendering a small probe chat.
    """

    def __init__(self, hf_tokenizer: Any) -> None:
        self._hf_tokenizer = hf_tokenizer
        self.tools = ToolTemplate(hf_tokenizer, self._try_render)

    @cached_property
    def opens_reasoning(self) -> bool:
        """Whether the generation prompt ends with `<think>`, so that the model's turn starts inside its reasoning."""
        return self._try_render([_PROBE_QUESTION]).rstrip().endswith(THINK.opener)

    def encode(self, prompt: Prompt, tokens_of: Callable[[Message], Sequence[int] | None]) -> list[int]:
        """Return the prompt's token ids, reusing the sampled ids of earlier turns where `tokens_of` has them.

        Tokenizing a turn's text again may give different ids from those that were sampled, and miss the prefix cache.
        So such turns are rendered as placeholders, and their ids are spliced in.
        """
        messages = prompt.messages or ()
        known = {at: ids for at, message in enumerate(messages) if (ids := tokens_of(message))}
        if known and (padding := self._turn_padding) is not None:
            if reasoned := [at for at in known if THINK.closer in messages[at].content]:
                # Some templates drop the reasoning of earlier turns, to match how the model was trained. That matters
                # more than a cache hit, so the ids of such a turn are not reused.
                whole = self._render(messages, prompt.tools)
                for at in reasoned:
                    thought = messages[at].content.partition(THINK.closer)[0].rpartition(THINK.opener)[2].strip()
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
            for part in text.split(TOKEN_BREAK)
            for token in chat_template.encode_escaped(self._hf_tokenizer, part)
        ]

    def _render(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> str:
        messages, tools = self.tools.prepare(messages, tools)
        return chat_template.render_chat(
            self._hf_tokenizer, messages, add_generation_prompt=True, tools=tools, escaped=True
        )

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

    def _try_render(self, messages: Sequence[Message], tools: Sequence[ToolSpec] = ()) -> str:
        try:
            return chat_template.render_chat(self._hf_tokenizer, messages, add_generation_prompt=True, tools=tools)
        except Exception:  # A template is arbitrary Jinja code, so unexpected input can raise any error.
            return ""


def _placeholder_turn() -> Message:
    return Message(role="assistant", content=_TURN_PLACEHOLDER)
