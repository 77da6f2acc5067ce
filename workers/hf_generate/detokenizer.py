"""Detokenization by transformers' `decode`, for tokenizers such as WordPiece whose tokens have no fixed bytes."""

from collections.abc import Sequence
from typing import Any

from scaffolding.types.tasks import GenerateTask
from scaffolding.workers.common.tokenizer import Detokenizer, Tokenizer
from scaffolding.workers.engine.request import Request


class DecodingTokenizer(Tokenizer):
    """Its `pieces` serve only as token labels in log-probabilities. Joining them may not give the text."""

    def __init__(self, hf_tokenizer: Any, size: int, context: int) -> None:
        pieces = [b""] * size
        special = set(hf_tokenizer.all_special_ids)
        for token, index in hf_tokenizer.get_vocab().items():
            if index < size and index not in special:
                pieces[index] = token.replace("▁", " ").encode()
        super().__init__(hf_tokenizer, size, context, pieces=pieces)
        self._tokenizer_size = min(size, len(hf_tokenizer))  # Embeddings are often padded past the last id.

    def decode(self, ids: Sequence[int]) -> str:
        """Decode `ids`, leaving out special tokens and a trailing incomplete character."""
        known = [token for token in ids if 0 <= token < self._tokenizer_size]
        text = self._hf_tokenizer.decode(known, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return str(text).rstrip("\ufffd")

    def _tokens_of(self, message: object) -> None:
        return None

    def _encode_prefix(self, text: str, ids: tuple[int, ...]) -> tuple[tuple[int, ...], bytes]:
        if all(0 <= token < len(self.pieces) for token in ids) and self.decode(ids) == text:
            return ids, b""
        return tuple(self._encode(text[: self._max_characters])), b""


class DecodingRequest(Request):
    """A `Request` whose every token must go through `accept`. The text of any other would come from `pieces`."""

    def _encode_prefix(
        self, task: GenerateTask, hint: tuple[int, ...], tokenizer: Tokenizer
    ) -> tuple[tuple[int, ...], Detokenizer]:
        assert isinstance(tokenizer, DecodingTokenizer)
        prefix, _ = tokenizer.encode_prefix(task.prefix, hint)
        return prefix, _DecodingDetokenizer(tokenizer, task, prefix)


class _DecodingDetokenizer(Detokenizer):
    """Decodes the whole turn again at each token, and appends the part that is new."""

    def __init__(self, tokenizer: DecodingTokenizer, task: GenerateTask, prefix: tuple[int, ...]) -> None:
        super().__init__(tokenizer.pieces, task.sampling.stop)
        self._decode = tokenizer.decode
        self._turn = list(prefix)
        self._decoded_length = len(self._decode(prefix))  # In characters.

    def push(self, token: int) -> bool:
        self._turn.append(token)
        new = self._decode(self._turn)[self._decoded_length :]
        self._decoded_length += len(new)
        return self.write(new.encode())
