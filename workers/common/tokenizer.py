"""Between text and tokens.

Decoding goes through a table of each token's bytes. That makes it a list lookup in the engine's loop, lets stop
strings match across token edges, and keeps a character that spans several tokens whole.
"""

import codecs
import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import Any, Generic, TypeVar

from scaffolding.errors import ConfigError, PromptError, PromptTooLong
from scaffolding.types.prompt import Message, Prompt
from scaffolding.workers.common.chat_format import ChatFormat
from scaffolding.workers.common.chat_template import check_unicode
from scaffolding.workers.common.token_array import Tokens, token_array
from scaffolding.workers.common.tool_parser import MARKERS, SPECIAL, ToolCallParser

_Utf8 = codecs.getincrementaldecoder("utf-8")
T = TypeVar("T")


class CachedEncoder(Generic[T]):
    """`encode` with a cache of the last `size` prompts, which also holds those that it refused."""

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
    def __init__(self, hf_tokenizer: Any, size: int, context: int, *, pieces: list[bytes] | None = None) -> None:
        self.pieces = pieces or _token_bytes(hf_tokenizer, size)  # empty for special tokens, which never show in text
        self.chat = ChatFormat(hf_tokenizer)
        self._hf_tokenizer = hf_tokenizer
        self._context = context
        self._most_characters = context * max(map(len, hf_tokenizer.get_vocab()))
        # All samples of a run ask for the same prompt, and get the same array, which they must not change.
        self.encode_prompt = CachedEncoder(self._encode_prompt, 256)
        self.encode_prefix = lru_cache(maxsize=64)(
            self._encode_prefix
        )  # the branches of a search ask for the same turn

    @cached_property
    def marked_pieces(self) -> list[bytes]:
        """`pieces` for a `ToolCallParser`, which must see call and reasoning markers even if they are special."""
        marked = self.pieces.copy()
        for token, added in self._hf_tokenizer.added_tokens_decoder.items():
            if added.content in MARKERS and token < len(marked) and not marked[token]:
                marked[token] = SPECIAL + added.content.encode()
        return marked

    def decode_marked(self, ids: Sequence[int]) -> bytes | None:
        """With their markers. None if they are not this model's."""
        known = not ids or 0 <= min(ids) <= max(ids) < len(self.pieces)
        return decode_bytes(self.marked_pieces, ids) if known else None

    def _tokens_of(self, message: Message) -> tuple[int, ...] | None:
        """A turn's tokens without its end, if they say just what the message does and hide no other special token."""
        ids = message.token_ids
        if (
            not ids
            or message.role != "assistant"
            or len(ids) > self._context
            or (data := self.decode_marked(ids)) is None
        ):
            return None
        ids = ids if self.marked_pieces[ids[-1]] else ids[:-1]
        if not all(map(self.marked_pieces.__getitem__, ids)):
            return None
        if not message.tool_calls:
            return ids if decode_bytes(self.pieces, ids).decode(errors="replace") == message.content else None
        reader = ToolCallParser(self.chat.dialect)
        text = (reader.push(data) + reader.flush()).decode(errors="replace")
        calls = [call.model_copy(update={"id": ""}) for call in message.tool_calls]
        return ids if text == message.content and reader.calls() == calls else None

    def _encode_prefix(self, text: str, ids: tuple[int, ...]) -> tuple[tuple[int, ...], bytes]:
        """Tokens for a turn so far, and the bytes of a character that they leave unfinished.

        As many of `ids` as do spell the start of `text` are kept, since encoding the text afresh may give other tokens
        than the model wrote, and miss the cache.
        """
        if not text and not ids:
            return (), b""
        if ids and not 0 <= min(ids) <= max(ids) < len(self.pieces):
            ids = ()
        written, unfinished = whole_characters(decode_bytes(self.pieces, ids))
        if written == text:
            return ids, unfinished
        decoder = _Utf8("replace")
        kept = covered = at = 0
        for count, token in enumerate(ids, 1):
            piece = decoder.decode(self.pieces[token])
            if not text.startswith(piece, at):
                break
            at += len(piece)
            if piece and not decoder.getstate()[0]:
                kept, covered = count, at
        rest = text[covered : covered + self._most_characters]  # with more than that, the context is full either way
        return (*ids[:kept], *self._encode_within(rest)), b""

    def _encode_prompt(self, prompt: Prompt) -> Tokens:
        if prompt.token_ids is not None:
            ids = list(prompt.token_ids)
        elif prompt.messages is None:
            ids = self._encode(prompt.question, whole=True, raw=True)
        elif self._hf_tokenizer.chat_template:
            texts = [message.content for message in prompt.messages]
            texts += [call.arguments for message in prompt.messages for call in message.tool_calls]
            texts += [text for tool in prompt.tools for text in (tool.description, tool.parameters)]
            self.check_size(sum(map(len, texts)))
            ids = self.chat.encode(prompt, self._tokens_of)
        elif prompt.tools:
            raise ConfigError("This model has no chat template to show it tools: use an instruction-tuned one.")
        elif [message.role for message in prompt.messages] == ["user"]:  # a base model reads a question as it is
            ids = self._encode(prompt.question, whole=True)
        else:
            raise ConfigError("This model has no chat template: use an instruction-tuned one, or Prompt(text=...).")
        if not ids:
            raise PromptError("The prompt is empty: give the model a question.")
        if len(ids) >= self._context:
            raise self._too_long(f"{len(ids)} tokens")
        if max(ids) >= len(self.pieces):
            raise PromptError(f"The prompt has token id {max(ids)}, and the model's ids end at {len(self.pieces) - 1}.")
        return token_array(ids)

    def _encode(self, text: str, *, whole: bool = False, raw: bool = False) -> list[int]:
        """A `whole` text gets the tokens that begin one, and only `raw` text can spell special tokens."""
        self.check_size(len(text))
        check_unicode(text)
        return list(
            self._hf_tokenizer.encode(text, add_special_tokens=whole, split_special_tokens=not raw, verbose=False)
        )

    def check_size(self, characters: int) -> None:
        if characters > self._most_characters:  # no tokenization could make it fit, so do not spend seconds on one
            raise self._too_long(f"{characters} characters")

    def _encode_within(self, text: str) -> list[int]:
        """Encode the middle of a text, where SentencePiece must not put the space that it starts a text with."""
        ids = self._encode(text)
        if self._spells(ids, text):
            return ids
        anchored = self._encode("\n" + text[: self._most_characters - 1])[len(self._encode("\n")) :]
        return anchored if self._spells(anchored, text) else ids

    def _spells(self, ids: list[int], text: str) -> bool:
        return b"".join([self.pieces[token] for token in ids if token < len(self.pieces)]) == text.encode()

    def _too_long(self, size: str) -> PromptTooLong:
        return PromptTooLong(
            f"The prompt has {size}, and the context holds {self._context} tokens with the answer: "
            "shorten it, or use a model with a longer context."
        )


class Detokenizer:
    """The text of one generation, built a token at a time."""

    __slots__ = ("_data", "_pieces", "_stops", "_taken")

    def __init__(self, pieces: list[bytes], stops: Sequence[str], unfinished: bytes = b"") -> None:
        self._pieces = pieces
        self._stops = [stop.encode() for stop in stops]
        self._data = bytearray(unfinished)
        self._taken = 0

    def push(self, token: int) -> bool:
        """Add a token, and say whether it completes a stop string. The text then ends with that string."""
        return self.write(self._pieces[token])

    def write(self, piece: bytes) -> bool:
        """`push` for bytes."""
        data, before = self._data, len(self._data)
        data += piece
        stopped = False
        for stop in self._stops:  # each match shortens the text, so the stop that ends first wins
            if (at := data.find(stop, max(0, before - len(stop) + 1))) >= 0:
                del data[at + len(stop) :]
                stopped = True
        return stopped

    def take(self) -> str:
        """The text since the last call. An unfinished character is held back."""
        text, used = codecs.utf_8_decode(self._data[self._taken :], "replace")
        self._taken += used
        return text


def decode_bytes(pieces: list[bytes], ids: Sequence[int]) -> bytes:
    """The table is too large for the processor's caches, and `itemgetter` lets it wait for many misses at once."""
    return b"".join(itemgetter(*ids)(pieces) if len(ids) > 1 else [pieces[token] for token in ids])


def whole_characters(data: bytes) -> tuple[str, bytes]:
    """The text, and the bytes of a character that it leaves unfinished."""
    decoder = _Utf8("replace")
    return decoder.decode(data), decoder.getstate()[0]


def token_decoder_of(hf_tokenizer: Any) -> Callable[[str], bytes] | None:
    """From a token to its bytes. None if those depend on the token's neighbours, as in WordPiece."""
    backend = getattr(hf_tokenizer, "backend_tokenizer", None)
    decoder = json.loads(backend.decoder.__getstate__()) if backend and backend.decoder else {}
    stages = {stage.get("type") for stage in decoder.get("decoders", [decoder])}
    if stages == {"ByteLevel"}:
        return _byte_level
    if stages & {"Metaspace", "Replace"} and stages <= {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}:
        return _sentencepiece
    return None


def _token_bytes(hf_tokenizer: Any, size: int) -> list[bytes]:
    if (bytes_of := token_decoder_of(hf_tokenizer)) is None:
        raise ConfigError("The engine reads byte-level and SentencePiece tokenizers, and this model has neither.")
    pieces = [b""] * size  # checkpoints often pad their embeddings past the tokenizer's last id
    added = hf_tokenizer.added_tokens_decoder
    for token, index in hf_tokenizer.get_vocab().items():
        if index < size:
            pieces[index] = bytes_of(token) if index not in added else b"" if added[index].special else token.encode()
    return pieces


# Byte-level vocabularies write a visible Latin-1 byte as itself, and the others as the code points from 256 up.
_HIDDEN_BYTES = [byte for byte in range(256) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
_TO_LATIN_1 = dict(enumerate(_HIDDEN_BYTES, 256))
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_level(token: str) -> bytes:
    try:
        return token.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:  # outside the byte alphabet, so it stands for itself
        return token.encode()


def _sentencepiece(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()
