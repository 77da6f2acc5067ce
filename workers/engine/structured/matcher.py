"""Compiles grammars with llguidance, and tracks each sequence's state in its grammar to give its token bitmask."""

import asyncio
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from scaffolding.errors import ConfigError, PromptError, WorkerError
from scaffolding.extras import needs_extra
from scaffolding.workers.common.text.token_array import Tokens
from scaffolding.workers.common.text.tokenizer import Tokenizer
from scaffolding.workers.common.tool_calls.call_format import CallFormat
from scaffolding.workers.common.tool_calls.formats.hermes import HERMES
from scaffolding.workers.engine.structured.grammar import MAX_PROPERTIES, SPACINGS, GrammarSpec, to_lark
from scaffolding.workers.engine.structured.lark import SpecialTokens
from scaffolding.workers.engine.structured.replicas import Replicas

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

MAX_CACHED = 64  # compiled grammars that a worker keeps, at about 4 MiB each
_MAX_REPLICATED = 4  # Only that many of the grammars last used keep more than one replica.
# Tokens of a prefix that are consumed in one call. llguidance holds the GIL for about 10 microseconds on each.
_PREFIX_CHUNK = 128
_MAX_THREADS = 16
# Masks differ thirtyfold in cost, and a thread can take over only the work of another replica.
_REPLICAS_PER_THREAD = 4
# llguidance allows a slice of the vocabulary all at once where it can, and tries the other tokens one by one. These are
# its own slices with three more lengths, which speeds up the masks in a string with a `maxLength`.
_IN_STRING = r'[^"\\\x00-\x1F\x7F]'
_SLICES = [r"[\x20\x0A\x0D\x09]+", *(f"{_IN_STRING}{{1,{most}}}" for most in (4, 7, 10, 14, 30)), f"{_IN_STRING}+"]


class GrammarMatcher:
    """One sequence's state in its grammar. It implements the scheduler's `Matcher`.

    Consuming a token takes longer than all else that the host does with it, and holds the GIL. So a matcher falls
    behind its sequence until the next bitmask, when the whole batch's catch up in parallel.
    """

    def __init__(
        self, compiler: "GrammarCompiler", state: "LLMatcher", option: str, replicas: Replicas, replica: int
    ) -> None:
        self.consumed = 0  # how many of its sequence's tokens the state covers; whoever hands it to one sets this
        self._compiler = compiler
        self._state = state
        self._option = option
        self._replicas = replicas
        self._replica = replica  # the same for the states that share a lock

    def check_ending(self) -> None:
        """Raise `WorkerError` unless the turn may end here. The end token's bitmask has brought the state up to date.

        At a dead end or a limit, llguidance allows only the end token. That must not pass for a valid ending.
        """
        if not self._state.is_accepting():
            _fail(self._state, self._option, self._replicas)

    def after(self, tokens: list[int]) -> "GrammarMatcher | None":
        """A copy that has also consumed `tokens`, or None if the grammar rejects them."""
        state = self._state.deep_copy()
        fits = state.try_consume_tokens(tokens) == len(tokens)
        return GrammarMatcher(self._compiler, state, self._option, self._replicas, self._replica) if fits else None

    def token_bitmask(self, rows: list[tuple["GrammarMatcher", Tokens]], *, pinned: bool) -> Tensor:
        states, newest = [], []
        # Each thread takes a contiguous part of the work, so in this order few of them want the same lock.
        for row, (matcher, tokens) in sorted(enumerate(rows), key=lambda each: each[1][0]._replica):
            states.append((matcher._state, row))
            if matcher.consumed < len(tokens):  # by one, since each token needed a bitmask
                newest.append((matcher._state, tokens[matcher.consumed]))
                matcher.consumed += 1
        return self._compiler.token_bitmask(newest, states, pinned=pinned)


class GrammarCompiler:
    """Compiles and caches the grammars of one model. Compiling runs on its own thread, and does not hold the GIL."""

    def __init__(self, hf_tokenizer: Any, tokenizer: Tokenizer, eos_ids: frozenset[int], *, on_cpu: bool) -> None:
        self._hf_tokenizer, self._tokenizer = hf_tokenizer, tokenizer
        self._num_threads = min(_MAX_THREADS, torch.get_num_threads() if on_cpu else os.cpu_count() or 1)
        self.eos_ids = sorted(token for token in eos_ids if token < len(tokenizer.pieces))
        # With one thread, siblings that ask for the same grammar compile it only once.
        self._compiler = ThreadPoolExecutor(1, "scaffolding-grammars")
        self._replicator = ThreadPoolExecutor(self._num_threads, "scaffolding-grammars")
        # A string is the reason that compiling failed. Only the compiler's thread writes to this.
        self._compiled: dict[GrammarSpec, Replicas | str] = {}
        self._replicated: list[Replicas] = []  # least recently used first
        # Indexing the vocabulary holds the GIL for up to a second, so it is done now and not while requests run.
        with suppress(ConfigError):
            _ = self._ll_tokenizer, self._special_tokens, self._byte_tokens

    def close(self) -> None:
        self._compiler.shutdown(wait=False)
        self._replicator.shutdown(wait=False)

    async def compiled(self, spec: GrammarSpec) -> Replicas:
        """Raises `ConfigError` if the grammar cannot be enforced."""
        if (replicas := self._cached(spec)) is None:
            replicas = await asyncio.wrap_future(self._compiler.submit(self._compile_once, spec))
        if isinstance(replicas, str):
            raise ConfigError(replicas)
        return replicas

    async def matcher(self, spec: GrammarSpec, prefix: Sequence[int]) -> GrammarMatcher:
        """A matcher that has consumed `prefix`, the turn so far. Raises `PromptError` if the grammar rejects it.

        A caller may have spaced the prefix's JSON in another way than ours. It then gets the strictest spacing it fits.
        """
        for spacing in SPACINGS if spec.json_schema or spec.tools else SPACINGS[:1]:
            replicas = await self.compiled(replace(spec, spacing=spacing))
            initial = await self._take(replicas)
            state = initial.deep_copy()
            if (count := await _consume(state, prefix)) == len(prefix):
                return GrammarMatcher(self, state, spec.option, replicas, id(initial))
            if state.is_error():
                _fail(state, spec.option, replicas)
        good, bad = self._decode(prefix[:count])[-40:], self._decode(prefix[count:])[:40]
        raise PromptError(
            f"The text to continue does not fit {spec.option}: {bad!r} cannot follow {good!r}. "
            "A grammar holds for all of the final text, so append only what it allows."
        )

    def spell(self, markup: str, text: bytes = b"") -> list[int]:
        """Tokens that take a grammar through `markup`, whose tags may be special tokens, and then through `text`."""
        tokens: list[int] = []
        for part in *self._special_tokens.split(markup), text:
            if isinstance(part, int):
                tokens.append(part)
            else:  # No grammar takes the end token in the place of a byte that the vocabulary lacks.
                data = part if isinstance(part, bytes) else part.encode()
                tokens += [self._byte_tokens.get(byte, self.eos_ids[0]) for byte in data]
        return tokens

    def token_bitmask(
        self, tokens: list[tuple["LLMatcher", int]], rows: list[tuple["LLMatcher", int]], *, pinned: bool
    ) -> Tensor:
        """On a pool of threads, consume `tokens`, and then fill `rows` in the layout of `Matcher.token_bitmask`.

        A state that fails to consume its token allows only the end token from then on.
        """
        if tokens:
            self._threads.consume_token_par(tokens)
        width = -(-self._ll_tokenizer.vocab_size // 32) * 4
        bits = torch.empty((len(rows), width), dtype=torch.uint8, pin_memory=pinned)
        self._threads.unsafe_compute_mask_ptr(rows, bits.data_ptr(), width, len(rows))
        return bits

    @cached_property
    def _threads(self) -> "LLExecutor":
        from llguidance import LLExecutor

        return LLExecutor(self._num_threads)

    @cached_property
    def _ll_tokenizer(self) -> "LLTokenizer":
        with needs_extra("structured", "Constrained decoding (json_schema, regex or tool_choice)"):
            from llguidance import LLTokenizer
        if not self.eos_ids:
            raise ConfigError("This model has no end-of-sequence token, with which a grammar could end its turn.")
        backend = self._hf_tokenizer.backend_tokenizer
        size = max(len(self._tokenizer.pieces), len(self._hf_tokenizer))
        try:
            return LLTokenizer(backend.to_str(), n_vocab=size, eos_token=self.eos_ids, slices=_SLICES)
        except ValueError as error:
            raise ConfigError(f"llguidance cannot read this model's tokenizer: {error}") from error

    @cached_property
    def _special_tokens(self) -> SpecialTokens:
        added, is_special = self._hf_tokenizer.added_tokens_encoder, self._ll_tokenizer.is_special_token
        return SpecialTokens({text: token for text, token in added.items() if is_special(token)})

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        return {piece[0]: token for token, piece in enumerate(self._tokenizer.pieces) if len(piece) == 1}

    async def _take(self, replicas: Replicas) -> "LLMatcher":
        self._replicated = [*(each for each in self._replicated if each is not replicas), replicas]
        if len(self._replicated) > _MAX_REPLICATED:
            self._replicated.pop(0).keep_only_first()
        return await replicas.take()

    def _cached(self, spec: GrammarSpec) -> Replicas | str | None:
        replicas = self._compiled.get(spec)
        return None if isinstance(replicas, Replicas) and replicas.failed else replicas

    def _compile_once(self, spec: GrammarSpec) -> Replicas | str:
        if self._cached(spec) is None:
            self._compiled[spec] = self._compile(spec)
            if len(self._compiled) > MAX_CACHED:
                del self._compiled[next(iter(self._compiled))]
        return self._compiled[spec]

    def _compile(self, spec: GrammarSpec) -> Replicas | str:
        call_format = self._tokenizer.chat.tools.format
        # Only JSON's grammar finds out that a schema is malformed, or that no arguments fit it.
        needs_check = spec.tools and call_format.arguments and spec.begins_at == "final text"
        if needs_check and isinstance(refusal := self._compile_for(spec, HERMES), str):
            return refusal
        return self._compile_for(spec, call_format)

    def _compile_for(self, spec: GrammarSpec, call_format: CallFormat) -> Replicas | str:
        index = self._ll_tokenizer
        try:
            grammar = to_lark(spec, call_format, self._special_tokens)
        except (ValueError, RecursionError) as error:
            reason = str(error)
        else:
            most = _REPLICAS_PER_THREAD * self._num_threads
            replicas = Replicas(partial(_initial_state, index, grammar), self._replicator, most)
            if not replicas.first.is_error():
                return replicas
            reason = _error_of(replicas.first)
        if len(spec.tools) > 1 or (spec.tools and spec.option != "tool_choice"):  # find the tool that causes the error
            for tool in spec.tools:
                if isinstance(refusal := self._compile_for(GrammarSpec(None, None, (tool,), 1), call_format), str):
                    return refusal
        alone = len(spec.tools) == 1 and spec.option == "tool_choice"
        subject = f"the parameters of the tool {spec.tools[0].name!r}" if alone else f"this {spec.option}"
        return f"The engine cannot enforce {subject}: {reason}"

    def _decode(self, tokens: Sequence[int]) -> str:
        return b"".join(self._tokenizer.pieces[token] for token in tokens).decode(errors="replace")


def _initial_state(index: "LLTokenizer", grammar: str) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    # Llguidance's parser needs about 4 items in a row for each optional key.
    limits = LLParserLimits(max_items_in_row=8 * MAX_PROPERTIES, verbose_errors=False)
    state = LLMatcher(index, grammar, log_level=0, limits=limits)
    state.compute_bitmask()  # this detects a grammar that no text fits, and every copy reuses its work
    return state


async def _consume(state: "LLMatcher", tokens: Sequence[int]) -> int:
    """Advance `state` by as many of `tokens` as it accepts, and return their number. Other tasks run between chunks."""
    for start in range(0, len(tokens), _PREFIX_CHUNK):
        if start:
            await asyncio.sleep(0)
        chunk = list(tokens[start : start + _PREFIX_CHUNK])
        if (count := state.try_consume_tokens(chunk)) < len(chunk):
            return start + count
    return len(tokens)


def _fail(state: "LLMatcher", option: str, replicas: Replicas) -> NoReturn:
    replicas.failed = True
    raise WorkerError(f"The grammar of {option} failed on the way, so simplify it: {_error_of(state)}")


def _error_of(matcher: "LLMatcher") -> str:
    """llguidance's error message, without its quotations from a grammar that the user never wrote."""
    message = matcher.get_error()
    if not message or message.startswith("NoExtension"):
        return "no text fits it."
    if cause := re.search(r"^error: (.*)", message, re.MULTILINE):
        return f"{cause[1]:.300}."
    line = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", message.partition("\n")[0])
    return f"{line.partition('. Enable')[0]:.300}."
