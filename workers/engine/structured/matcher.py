"""Compiles grammars with llguidance, and tracks each sequence's state in its grammar to give its token bitmask."""

import asyncio
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from scaffolding.errors import ConfigError, PromptError, WorkerError
from scaffolding.extras import needs_extra
from scaffolding.workers.common.text.tokenizer import Tokenizer
from scaffolding.workers.common.tool_calls.call_format import CallFormat
from scaffolding.workers.common.tool_calls.formats.hermes import HERMES
from scaffolding.workers.engine.scheduler.sequence import MaskRequest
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

    def __init__(self, compiler: "GrammarCompiler", state: "LLMatcher", option: str, replica: int) -> None:
        self.consumed = 0  # how many of its sequence's tokens the state covers; whoever hands it to one sets this
        self._compiler = compiler
        self._state = state
        self._option = option
        self._replica = replica  # the same for the states that share a lock

    def check_ending(self, tokens: Sequence[int]) -> None:
        """Raise `WorkerError` unless the turn may end after `tokens`.

        At a dead end or a limit, llguidance allows only the end token. That must not pass for a valid ending.
        """
        for token in tokens[self.consumed :]:
            self._state.consume_token(token)
        self.consumed = len(tokens)
        if not self._state.is_accepting():
            reason = _error_of(self._state)
            raise WorkerError(f"The grammar of {self._option} failed on the way, so simplify it: {reason}")

    def after(self, tokens: list[int]) -> "GrammarMatcher | None":
        """A copy that has also consumed `tokens`, or None if the grammar rejects them."""
        state = self._state.deep_copy()
        fits = state.try_consume_tokens(tokens) == len(tokens)
        return GrammarMatcher(self._compiler, state, self._option, self._replica) if fits else None

    def token_bitmask(self, requests: list[MaskRequest], rows: int, *, pinned: bool) -> Tensor:
        """A state that fails to consume a token allows only the end token from then on."""
        threads, width = self._compiler.threads, self._compiler.mask_bytes
        # Each thread takes a contiguous part of the work, so in this order few of them want the same lock.
        requests = behind = sorted(requests, key=attrgetter("matcher._replica"))
        while behind := [each for each in behind if each.matcher.consumed < len(each.tokens)]:
            threads.consume_token_par([(matcher._state, tokens[matcher.consumed]) for matcher, tokens, _, _ in behind])
            for each in behind:
                each.matcher.consumed += 1
        bits = torch.empty((rows, width), dtype=torch.uint8, pin_memory=pinned)
        # Drafts go into copies, since llguidance cannot roll back from a dead end that a wrong draft has led it into.
        if drafting := [(matcher._state.deep_copy(), row, drafts) for matcher, _, row, drafts in requests if drafts]:
            bits.numpy().fill(0)  # The rows after a draft that the grammar rejects are not written.
            threads.unsafe_compute_mask_ptr_with_draft_token(drafting, bits.data_ptr(), width, rows)
        if plain := [(matcher._state, row) for matcher, _, row, drafts in requests if not drafts]:
            threads.unsafe_compute_mask_ptr(plain, bits.data_ptr(), width, rows)
        return bits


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
        replicas = self._compiled.get(spec)
        if replicas is None:
            replicas = await asyncio.wrap_future(self._compiler.submit(self._compile_once, spec))
        if isinstance(replicas, str):
            raise ConfigError(replicas)
        return replicas

    async def matcher(self, spec: GrammarSpec, prefix: Sequence[int]) -> GrammarMatcher:
        """A matcher that has consumed `prefix`, the turn so far. Raises `PromptError` if the grammar rejects it.

        A caller may have spaced the prefix's JSON in another way than ours. It then gets the strictest spacing it fits.
        """
        for spacing in SPACINGS if spec.json_schema or spec.tools else SPACINGS[:1]:
            initial = await self._take(await self.compiled(replace(spec, spacing=spacing)))
            state = initial.deep_copy()
            if (count := await _consume(state, prefix)) == len(prefix):
                return GrammarMatcher(self, state, spec.option, id(initial))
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

    @cached_property
    def mask_bytes(self) -> int:
        """The size of one row of a bitmask."""
        return -(-self._ll_tokenizer.vocab_size // 32) * 4

    @cached_property
    def threads(self) -> "LLExecutor":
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

    def _compile_once(self, spec: GrammarSpec) -> Replicas | str:
        if spec not in self._compiled:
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


def _error_of(matcher: "LLMatcher") -> str:
    """llguidance's error message, without its quotations from a grammar that the user never wrote."""
    message = matcher.get_error()
    if not message or message.startswith("NoExtension"):
        return "no text fits it."
    if cause := re.search(r"^error: (.*)", message, re.MULTILINE):
        return f"{cause[1]:.300}."
    line = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", message.partition("\n")[0])
    return f"{line.partition('. Enable')[0]:.300}."
