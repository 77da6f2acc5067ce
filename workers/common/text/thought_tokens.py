"""The special tokens in a model's thought tags. They are text in its turn, where every other special token is not."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from scaffolding.workers.common.text.thinking import Thinking


class ThoughtTokens:
    """`eos_ids` are those that the checkpoint names."""

    def __init__(self, hf_tokenizer: Any, thinking: Thinking, eos_ids: Collection[int]) -> None:
        added = hf_tokenizer.added_tokens_decoder
        # Some checkpoints list gpt-oss's <|end|> among their EOS tokens, though it ends only the thought.
        endings = [each.ending for each in thinking.formats]
        in_turn = {token for token in eos_ids if token in added and any(added[token].content in e for e in endings)}
        self.eos_ids = frozenset(eos_ids) - in_turn or frozenset(eos_ids)
        self.texts: dict[int, str] = {
            token: each.content
            for token, each in added.items()
            if each.content in thinking.special_tokens and token not in self.eos_ids
        }
        self._ids = {text: token for token, text in self.texts.items()}
        self._token = _any_of(self._ids)
        tags = [tag for each in thinking.formats for tag in each.tags]
        # A turn that was cut off may end inside a tag of several tokens.
        beginnings = {tag[:length] for tag in tags for length in range(1, len(tag))}
        self._tag = re.compile(rf"(?:{_any_of(beginnings).pattern})\Z|{_any_of(tags).pattern}")

    def find(self, text: str) -> Iterator[tuple[int, int, int]]:
        """The start, end and id of each such token in a turn. Only whole tags count, so no turn can be forged."""
        for tag in self._tag.finditer(text) if self._ids else ():
            for token in self._token.finditer(text, *tag.span()):
                yield *token.span(), self._ids[token[0]]


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
