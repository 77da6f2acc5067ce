"""Tokenizes texts that are made of pieces, most of which it has seen before."""

import asyncio
from collections import OrderedDict
from typing import Any

from scaffolding.workers.common import chat_template
from scaffolding.workers.common.token_array import Tokens, token_array

_REMEMBERED = 16384  # pieces


class PieceEncoder:
    """Tokenizing each path whole and alone would take a search's host longer than scoring takes its GPU.

    So pieces are remembered, and the new ones of one turn of the event loop go to the tokenizer as one parallel batch.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._known: OrderedDict[str, Tokens] = OrderedDict()  # least recently used first
        self._wanted: dict[str, None] = {}

    async def encode(self, pieces: list[str]) -> Tokens:
        """No token may span two pieces. They have been through `templates.guard`."""
        known = self._known
        if new := [piece for piece in pieces if piece not in known]:
            chat_template.check_unicode("".join(new))
            self._wanted |= dict.fromkeys(new)
            await asyncio.sleep(0)  # the other callers of this turn add theirs, and the first to wake encodes them all
            self._wanted |= dict.fromkeys(piece for piece in pieces if piece not in known)  # some may be forgotten
            self._encode_wanted()
        ids = token_array()
        for piece in pieces:
            known.move_to_end(piece)
            ids += known[piece]
        while len(known) > _REMEMBERED:
            known.popitem(last=False)
        return ids

    def _encode_wanted(self) -> None:
        wanted, self._wanted = self._wanted, {}
        self._known |= {
            piece: token_array(chat_template.encode_guarded(self._tokenizer, piece))
            for piece in wanted
            if chat_template.GUARD in piece
        }
        if plain := [piece for piece in wanted if chat_template.GUARD not in piece]:
            backend = self._tokenizer.backend_tokenizer  # transformers' wrapper costs twice what the encoding does
            backend.no_padding()
            backend.no_truncation()
            backend.encode_special_tokens = False
            encodings = backend.encode_batch_fast(plain, add_special_tokens=False)
            self._known |= {piece: token_array(encoding.ids) for piece, encoding in zip(plain, encodings, strict=True)}
