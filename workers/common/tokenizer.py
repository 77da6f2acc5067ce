"""Prompt tokenization and incremental detokenization.

Detokenization uses a table of each token's bytes, called `pieces`. Decoding a token is then one list lookup, stop
strings match across token boundaries, and a character that spans several tokens comes out whole.
"""

import codecs
import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import Any, Generic, TypeVar, cast

from scaffolding.errors import ConfigError, PromptError, PromptTooLong
from scaffolding.types.prompt import Message, Prompt
from scaffolding.types.stop_strings import find_stop
from scaffolding.workers.common.chat_format import ChatFormat
from scaffolding.workers.common.chat_template import check_unicode
from scaffolding.workers.common.token_array import Tokens, token_array

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
T = TypeVar("T")


class CachedEncoder(Generic[T]):
    """An LRU cache around `encode`. It caches a `PromptError` too, so that a bad prompt is tokenized only once."""

    def __init__(self, encode: Callable[[Prompt], T], size: int) -> None:
        self._encode = encode
        self._outcome = lru_cache(maxsize=size)(self._encoded_or_refused)

    def __call__(self, prompt: Prompt) -> T:
        if isinstance(outcome := self._outcome(prompt), PromptError):
            raise type(outcome)(*outcome.args)
        return outcome

    def _encoded_or_refused(self, prompt: Prompt) -> T | PromptError:
        try:
            return self._encode(prompt)
        except PromptError as error:
            return error.with_traceback(None)


class Tokenizer:
    """Wraps a transformers tokenizer. `size` is the model's vocabulary size, and `context` is in tokens."""

    def __init__(self, hf_tokenizer: Any, size: int, context: int, *, pieces: list[bytes] | None = None) -> None:
        # The bytes of each token id. They are empty for special tokens, which never appear in text.
        self.pieces = pieces or _token_bytes(hf_tokenizer, size)
        self.chat = ChatFormat(hf_tokenizer)
        self._hf_tokenizer = hf_tokenizer
        self._context = context
        self._max_characters = context * max(map(len, hf_tokenizer.get_vocab()))
        # The samples of a run share one prompt, and all get the same array, so callers must not modify it.
        self.encode_prompt = CachedEncoder(self._encode_prompt, 256)
        self.encode_prefix = lru_cache(maxsize=64)(self._encode_prefix)  # A search's branches share a prefix.

    @cached_property
    def marked_pieces(self) -> list[bytes]:
        """`pieces` for a `ToolCallParser`, which must see tool-call and reasoning markers even if they are special."""
        return self.chat.tools.mark(self.pieces)

    @cached_property
    def _adds_bos(self) -> bool:
        return self._encode("a", add_special_tokens=True)[:1] == [self._hf_tokenizer.bos_token_id]

    def decode_marked(self, ids: Sequence[int]) -> bytes | None:
        """Decode `ids` with `marked_pieces`. Return None if any id is outside this model's vocabulary."""
        known = not ids or 0 <= min(ids) <= max(ids) < len(self.pieces)
        return decode_bytes(self.marked_pieces, ids) if known else None

    def _tokens_of(self, message: Message) -> tuple[int, ...] | None:
        """The sampled ids of an earlier assistant turn without its EOS token, or None if they cannot be reused.

        The ids may come from a client. They are trusted only if they decode to exactly the message's content and tool
        calls, and contain no other special token.
        """
        ids = message.token_ids
        if not ids or message.role != "assistant" or len(ids) > self._context:
            return None
        if (data := self.decode_marked(ids)) is None:
            return None
        ids = ids if self.marked_pieces[ids[-1]] else ids[:-1]
        if not all(map(self.marked_pieces.__getitem__, ids)):
            return None
        if not message.tool_calls:
            return ids if decode_bytes(self.pieces, ids).decode(errors="replace") == message.content else None
        return ids if self.chat.tools.reads_as(data, message) else None

    def _encode_prefix(self, text: str, ids: tuple[int, ...]) -> tuple[tuple[int, ...], bytes]:
        """Tokenize the partial turn `text`. Return its ids, and the trailing bytes of an incomplete character.

        `ids` are the tokens that were sampled for it. They are kept for as long as they match `text`, since tokenizing
        the text again may give different ids and miss the prefix cache.
        """
        if not text and not ids:
            return (), b""
        if ids and not 0 <= min(ids) <= max(ids) < len(self.pieces):
            ids = ()
        written, unfinished = split_incomplete_utf8(decode_bytes(self.pieces, ids))
        if written == text:
            return ids, unfinished
        decoder = _Utf8Decoder("replace")
        kept = covered = at = 0  # The first `kept` tokens decode to exactly the first `covered` characters.
        for count, token in enumerate(ids, 1):
            piece = decoder.decode(self.pieces[token])
            if not text.startswith(piece, at):
                break
            at += len(piece)
            if piece and not decoder.getstate()[0]:
                kept, covered = count, at
        rest = text[covered : covered + self._max_characters]  # Anything longer fills the context anyway.
        return (*ids[:kept], *self._encode_continuation(rest)), b""

    def _encode_prompt(self, prompt: Prompt) -> Tokens:
        if prompt.token_ids is not None:
            ids = list(prompt.token_ids)
        elif prompt.messages is None:
            ids = self._encode(prompt.question, add_special_tokens=True, raw=True)
            if ids[:2] == [self._hf_tokenizer.bos_token_id] * 2 and self._adds_bos:  # The text has its own.
                del ids[0]
        elif self._hf_tokenizer.chat_template:
            texts = [message.content for message in prompt.messages]
            texts += [call.arguments for message in prompt.messages for call in message.tool_calls]
            texts += [text for tool in prompt.tools for text in (tool.description, tool.parameters)]
            self.check_size(sum(map(len, texts)))
            ids = self.chat.encode(prompt, self._tokens_of)
        elif prompt.tools:
            raise ConfigError("This model has no chat template to show it tools: use an instruction-tuned one.")
        elif [message.role for message in prompt.messages] == ["user"]:  # A base model gets the bare question.
            ids = self._encode(prompt.question, add_special_tokens=True)
        else:
            raise ConfigError("This model has no chat template: use an instruction-tuned one, or Prompt(text=...).")
        if not ids:
            raise PromptError("The prompt is empty: give the model a question.")
        if len(ids) >= self._context:
            raise self._too_long(f"{len(ids)} tokens")
        if max(ids) >= len(self.pieces):
            raise PromptError(f"The prompt has token id {max(ids)}, and the model's ids end at {len(self.pieces) - 1}.")
        return token_array(ids)

    def _encode(self, text: str, *, add_special_tokens: bool = False, raw: bool = False) -> list[int]:
        """Special tokens that are written in `text` are tokenized as plain text, unless it is `raw`."""
        self.check_size(len(text))
        check_unicode(text)
        return list(
            self._hf_tokenizer.encode(
                text, add_special_tokens=add_special_tokens, split_special_tokens=not raw, verbose=False
            )
        )

    def check_size(self, characters: int) -> None:
        """Refuse a text that no tokenization could fit in the context, without spending seconds on tokenizing it."""
        if characters > self._max_characters:
            raise self._too_long(f"{characters} characters")

    def _encode_continuation(self, text: str) -> list[int]:
        """Tokenize text that follows other text.

        SentencePiece adds a space at the start of its input. To avoid that, the text is tokenized after a newline whose
        tokens are then dropped.
        """
        ids = self._encode(text)
        if self._decodes_to(ids, text):
            return ids
        anchored = self._encode("\n" + text[: self._max_characters - 1])[len(self._encode("\n")) :]
        return anchored if self._decodes_to(anchored, text) else ids

    def _decodes_to(self, ids: list[int], text: str) -> bool:
        return b"".join([self.pieces[token] for token in ids if token < len(self.pieces)]) == text.encode()

    def _too_long(self, size: str) -> PromptTooLong:
        return PromptTooLong(
            f"The prompt has {size}, and the context holds {self._context} tokens with the answer: "
            "shorten it, or use a model with a longer context."
        )


class Detokenizer:
    """The incremental detokenizer of one sequence, which also matches its stop strings.

    `unfinished` holds the bytes of a character that the prefix left incomplete.
    """

    __slots__ = ("_data", "_pieces", "_read_offset", "_stop_last_bytes", "_stops")

    def __init__(self, pieces: list[bytes], stops: Sequence[str], unfinished: bytes = b"") -> None:
        self._pieces = pieces
        self._stops = [stop.encode() for stop in stops]
        self._stop_last_bytes = {stop[-1] for stop in self._stops}
        self._data = bytearray(unfinished)
        self._read_offset = 0

    def push(self, token: int) -> bool:
        """Add a token, and return whether it completes a stop string. The text is then cut just after that string."""
        return self.write(self._pieces[token])

    def write(self, piece: bytes) -> bool:
        """Like `push`, for bytes that are already decoded."""
        data = self._data
        data += piece
        # This runs for every streamed token, and few tokens hold the last byte of a stop string.
        if self._stop_last_bytes.isdisjoint(piece):
            return False
        if (end := find_stop(cast(bytes, data), self._stops, seen=len(data) - len(piece))) is None:
            return False
        del data[end:]
        return True

    def take(self) -> str:
        """Return the text that is new since the last call. An incomplete character is held back."""
        text, used = codecs.utf_8_decode(self._data[self._read_offset :], "replace")
        self._read_offset += used
        return text


def decode_bytes(pieces: list[bytes], ids: Sequence[int]) -> bytes:
    """Join the bytes of `ids`. The table is larger than the CPU's caches, and `itemgetter` overlaps the misses."""
    return b"".join(itemgetter(*ids)(pieces) if len(ids) > 1 else [pieces[token] for token in ids])


def split_incomplete_utf8(data: bytes) -> tuple[str, bytes]:
    """Decode UTF-8. Return the text, and the trailing bytes of an incomplete character."""
    decoder = _Utf8Decoder("replace")
    return decoder.decode(data), decoder.getstate()[0]


def token_decoder_of(hf_tokenizer: Any) -> Callable[[str], bytes] | None:
    """Return a function from a token to its bytes, or None if they depend on its neighbours, as in WordPiece."""
    backend = getattr(hf_tokenizer, "backend_tokenizer", None)
    decoder = json.loads(backend.decoder.__getstate__()) if backend and backend.decoder else {}
    stages = {stage.get("type") for stage in decoder.get("decoders", [decoder])}
    if stages == {"ByteLevel"}:
        return _byte_level_bytes
    if stages & {"Metaspace", "Replace"} and stages <= {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}:
        return _sentencepiece_bytes
    return None


def _token_bytes(hf_tokenizer: Any, size: int) -> list[bytes]:
    if (bytes_of := token_decoder_of(hf_tokenizer)) is None:
        raise ConfigError("The engine reads byte-level and SentencePiece tokenizers, and this model has neither.")
    pieces = [b""] * size  # Embeddings are often padded past the tokenizer's last id.
    added = hf_tokenizer.added_tokens_decoder
    for token, index in hf_tokenizer.get_vocab().items():
        if index < size:
            pieces[index] = bytes_of(token) if index not in added else b"" if added[index].special else token.encode()
    return pieces


# Byte-level BPE writes a printable Latin-1 byte as itself, and maps the other bytes to code points from 256 up.
_UNPRINTABLE_BYTES = [byte for byte in range(256) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
_TO_LATIN_1 = dict(enumerate(_UNPRINTABLE_BYTES, 256))
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_level_bytes(token: str) -> bytes:
    try:
        return token.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:  # The token is outside the byte alphabet, so it is literal text.
        return token.encode()


def _sentencepiece_bytes(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()
