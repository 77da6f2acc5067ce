"""A caching tokenizer for a process reward model's inputs, which are mostly steps that it has seen before."""

import asyncio
from collections import OrderedDict
from typing import Any

from scaffolding.workers.common.text import chat_template
from scaffolding.workers.common.text.token_array import Tokens, token_array

_CACHE_SIZE = 16384  # The number of pieces in the LRU cache.


class PieceEncoder:
    """Tokenizes a text that is given as pieces, such as a question and its steps.

    In a search, tokenizing each whole path separately would take the CPU longer than scoring takes the GPU. So pieces
    are cached, and the new pieces from one iteration of the event loop are tokenized as one parallel batch.
    """

    def __init__(self, hf_tokenizer: Any) -> None:
        self._hf_tokenizer = hf_tokenizer
        self._cache: OrderedDict[str, Tokens] = OrderedDict()  # The least recently used piece is first.
        self._pending: dict[str, None] = {}  # An ordered set of the pieces to tokenize next.

    async def encode(self, pieces: list[str]) -> Tokens:
        """The pieces must already be escaped, and be split only where no token could span the boundary."""
        cache = self._cache
        if new := [piece for piece in pieces if piece not in cache]:
            chat_template.check_unicode("".join(new))
            self._pending |= dict.fromkeys(new)
            # Other callers add their pieces during this yield, and the first to resume tokenizes them all.
            await asyncio.sleep(0)
            # Some pieces may have been evicted meanwhile.
            self._pending |= dict.fromkeys(piece for piece in pieces if piece not in cache)
            self._encode_pending()
        ids = token_array()
        for piece in pieces:
            cache.move_to_end(piece)
            ids += cache[piece]
        while len(cache) > _CACHE_SIZE:
            cache.popitem(last=False)
        return ids

    def _encode_pending(self) -> None:
        pending, self._pending = self._pending, {}
        self._cache |= {
            piece: token_array(chat_template.encode_escaped(self._hf_tokenizer, piece))
            for piece in pending
            if chat_template.ESCAPE in piece
        }
        if plain := [piece for piece in pending if chat_template.ESCAPE not in piece]:
            # transformers' wrapper takes twice as long as the tokenization itself.
            backend = self._hf_tokenizer.backend_tokenizer
            backend.no_padding()
            backend.no_truncation()
            backend.encode_special_tokens = False
            encodings = backend.encode_batch_fast(plain, add_special_tokens=False)
            self._cache |= {piece: token_array(encoding.ids) for piece, encoding in zip(plain, encodings, strict=True)}
