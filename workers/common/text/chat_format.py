"""Encodes a multi-turn chat, with its tools, tool calls and tool results, into prompt tokens."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from scaffolding.types.prompt import Message, Prompt, ToolSpec
from scaffolding.workers.common.text import chat_template
from scaffolding.workers.common.tool_calls.template import TOKEN_BREAK, ToolTemplate

# A Unicode noncharacter, like `chat_template.ESCAPE`, so ordinary text does not contain it.
_TURN_PLACEHOLDER = "\U0010ffff"  # Rendered in place of an assistant turn whose token ids are reused.
_MAX_SEARCHED_TURNS = 256  # Each costs one search of the rendered chat.
_PROBE_QUESTION = Message(role="user", content="Why?")


class SampledTurn(NamedTuple):
    """An earlier assistant turn as the model sampled it, without its EOS token."""

    ids: Sequence[int]
    text: str  # with its tags and the markup of its tool calls
    is_plain: bool  # It has no thought, and none of a thought's tags.


class ChatFormat:
    """Encodes chats with one model's chat template.

    Templates do not declare how they treat tools, system messages or earlier turns, so each property is detected on
    first use by rendering a small probe chat.
    """

    def __init__(self, hf_tokenizer: Any) -> None:
        self._hf_tokenizer = hf_tokenizer
        self.tools = ToolTemplate(hf_tokenizer, self._try_render)

    def encode(self, prompt: Prompt, variables: str | None, sampled: Mapping[int, SampledTurn]) -> list[int]:
        """Return the prompt's token ids, reusing those of the earlier turns that `sampled` has, by message index.

        Tokenizing a turn's text again may give different ids from those that were sampled, and miss the prefix cache.
        So a plain turn is rendered as a placeholder, and its ids are spliced in. Templates drop or rewrite thoughts, to
        match how the model was trained, so any other turn's ids are used only where its very text was rendered.
        """
        messages, padding = prompt.messages or (), self._turn_padding if sampled else None
        plain = {at: turn for at, turn in sampled.items() if turn.is_plain and padding is not None}
        others = [turn for at, turn in sampled.items() if at not in plain][-_MAX_SEARCHED_TURNS:]
        if plain:
            with_placeholders = [_placeholder_turn() if at in plain else message for at, message in enumerate(messages)]
            text = self._render(with_placeholders, prompt.tools, variables)
            first, *rest = text.split(f"{padding}{_TURN_PLACEHOLDER}")
            if len(rest) == len(plain):
                tokens = self._encode_reusing(first, others)
                for turn, after in zip(plain.values(), rest, strict=True):
                    tokens += [*turn.ids, *self._encode_reusing(after, others)]
                return tokens
        return self._encode_reusing(self._render(messages, prompt.tools, variables), others)

    def _encode_reusing(self, text: str, turns: Sequence[SampledTurn]) -> list[int]:
        """Tokenize `text`, with the ids of each turn that it holds once, just before a special token."""
        special_token = chat_template.special_tokens(self._hf_tokenizer)
        tokens, done = [], 0
        for turn in turns:
            start = text.find(turn.text, done)
            end = start + len(turn.text)
            if start >= 0 and special_token.match(text, end) and text.find(turn.text, end) < 0:
                tokens += [*self._encode(text[done:start]), *turn.ids]
                done = end
        return tokens + self._encode(text[done:])

    def _encode(self, text: str) -> list[int]:
        return [
            token
            for part in text.split(TOKEN_BREAK)
            for token in chat_template.encode_escaped(self._hf_tokenizer, part)
        ]

    def _render(self, messages: Sequence[Message], tools: Sequence[ToolSpec], variables: str | None) -> str:
        messages, tools = self.tools.prepare(messages, tools)
        return chat_template.render_chat(
            self._hf_tokenizer,
            messages,
            add_generation_prompt=True,
            tools=tools,
            escaped=True,
            variables=variables,
            split_thoughts=True,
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
