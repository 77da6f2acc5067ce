"""Text by the tokenizer's own `decode`, for tokenizers whose tokens have no spelling of their own in bytes."""

from collections.abc import Sequence
from typing import Any

from scaffolding.types.tasks import GenerateTask
from scaffolding.workers.common.tokenizer import Transcript, Vocabulary
from scaffolding.workers.engine.request import Request


class DecodedVocabulary(Vocabulary):
    """Its `pieces` only label tokens for log-probabilities: joined, they need not give the text."""

    def __init__(self, tokenizer: Any, size: int, context: int) -> None:
        pieces = [b""] * size
        special = set(tokenizer.all_special_ids)
        for token, index in tokenizer.get_vocab().items():
            if index < size and index not in special:
                pieces[index] = token.replace("▁", " ").encode()
        super().__init__(tokenizer, size, context, pieces=pieces)
        self._known = min(size, len(tokenizer))  # checkpoints often pad their embeddings past the tokenizer's last id

    def decode(self, ids: Sequence[int]) -> str:
        """Without a character that is still unfinished."""
        known = [token for token in ids if 0 <= token < self._known]
        text = self._tokenizer.decode(known, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return str(text).rstrip("\ufffd")

    def _tokens_of(self, message: object) -> None:
        return None

    def _resume(self, text: str, ids: tuple[int, ...]) -> tuple[tuple[int, ...], bytes]:
        if all(0 <= token < len(self.pieces) for token in ids) and self.decode(ids) == text:
            return ids, b""
        return tuple(self._encode(text[: self._most_characters])), b""


class DecodedRequest(Request):
    """Each of its tokens must go through `accept`, or its text would be joined from the pieces."""

    def _resume(
        self, task: GenerateTask, hint: tuple[int, ...], vocabulary: Vocabulary
    ) -> tuple[tuple[int, ...], Transcript]:
        assert isinstance(vocabulary, DecodedVocabulary)
        prefix, _ = vocabulary.resume(task.prefix, hint)
        return prefix, _DecodedTranscript(vocabulary, task, prefix)


class _DecodedTranscript(Transcript):
    def __init__(self, vocabulary: DecodedVocabulary, task: GenerateTask, prefix: tuple[int, ...]) -> None:
        super().__init__(vocabulary.pieces, task.sampling.stop)
        self._decode = vocabulary.decode
        self._turn = list(prefix)
        self._written = len(self._decode(prefix))  # characters

    def push(self, token: int) -> bool:
        self._turn.append(token)
        new = self._decode(self._turn)[self._written :]
        self._written += len(new)
        return self.write(new.encode())
