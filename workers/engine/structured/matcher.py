"""Grammars compiled by llguidance, and the tokens that they allow."""

import asyncio
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from scaffolding.errors import ConfigError, PromptError, WorkerError
from scaffolding.extras import needs_extra
from scaffolding.workers.common.tokenizer import Tokenizer
from scaffolding.workers.engine.structured.grammar import MOST_PROPERTIES, GrammarSpec, lark

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

KEPT = 64  # compiled grammars
_AT_ONCE = 128  # tokens of a prefix; llguidance keeps the GIL while it reads them, for some 10 microseconds each
_MOST_THREADS = 16


class GrammarMatcher:
    """One sequence's place in its grammar. It always follows the tokens that the host has seen."""

    def __init__(self, grammars: "GrammarCompiler", matcher: "LLMatcher", option: str) -> None:
        self.grammars = grammars
        self.matcher = matcher
        self._option = option

    def advance(self, token: int) -> None:
        # At a dead end or a limit llguidance allows only the end of the turn, which must not pass for a valid one.
        cut_short = token in self.grammars.eos_ids and not self.matcher.is_accepting()
        if cut_short or not self.matcher.consume_token(token):
            raise WorkerError(f"The grammar of {self._option} failed on the way, so simplify it: {_why(self.matcher)}")


class GrammarCompiler:
    """Of one model. Compiling happens on a thread of its own, without the GIL, and within llguidance's limits."""

    def __init__(self, hf_tokenizer: Any, tokenizer: Tokenizer, eos_ids: frozenset[int], *, on_cpu: bool) -> None:
        self._hf_tokenizer, self._tokenizer, self._on_cpu = hf_tokenizer, tokenizer, on_cpu
        self.eos_ids = sorted(token for token in eos_ids if token < len(tokenizer.pieces))
        self._compiler = ThreadPoolExecutor(1, "scaffolding-grammars")  # one, so that siblings compile once
        self._compiled: dict[GrammarSpec, LLMatcher | str] = {}  # or why not; only the compiler's thread writes
        # Indexing keeps the GIL for up to a second or so, which is better spent now than while others generate.
        with suppress(ConfigError):
            _ = self._index

    def close(self) -> None:
        self._compiler.shutdown(wait=False)

    async def compiled(self, rules: GrammarSpec) -> "LLMatcher":
        """To be copied, never advanced."""
        matcher = self._compiled.get(rules)
        if matcher is None:
            matcher = await asyncio.wrap_future(self._compiler.submit(self._compile_once, rules))
        if isinstance(matcher, str):
            raise ConfigError(matcher)
        return matcher

    async def guide(self, rules: GrammarSpec, prefix: Sequence[int]) -> GrammarMatcher:
        """At the end of `prefix`, the turn so far."""
        matcher = (await self.compiled(rules)).deep_copy()
        for start in range(0, len(prefix), _AT_ONCE):
            if start:
                await asyncio.sleep(0)
            tokens = list(prefix[start : start + _AT_ONCE])
            if (count := matcher.try_consume_tokens(tokens)) < len(tokens):
                good, bad = self._spelled(prefix[: start + count])[-40:], self._spelled(prefix[start + count :])[:40]
                raise PromptError(
                    f"The text to continue does not fit {rules.option}: {bad!r} cannot follow {good!r}. "
                    "A grammar holds for the whole turn, so append only what it allows."
                )
        return GrammarMatcher(self, matcher, rules.option)

    def allowed(self, guides: Sequence[GrammarMatcher], *, pinned: bool) -> Tensor:
        """[len(guides), W] uint8 on the host: bit `t % 8` of byte `t // 8` says if token t may come next."""
        width = -(-self._index.vocab_size // 32) * 4
        bits = torch.empty((len(guides), width), dtype=torch.uint8, pin_memory=pinned)
        work = [(guide.matcher, row) for row, guide in enumerate(guides)]
        self._threads.unsafe_compute_mask_ptr(work, bits.data_ptr(), width, len(guides))
        return bits

    @cached_property
    def _threads(self) -> "LLExecutor":
        from llguidance import LLExecutor

        return LLExecutor(min(_MOST_THREADS, torch.get_num_threads() if self._on_cpu else os.cpu_count() or 1))

    @cached_property
    def _index(self) -> "LLTokenizer":
        with needs_extra("structured", "Constrained decoding (json_schema, regex or tool_choice)"):
            from llguidance import LLTokenizer
        if not self.eos_ids:
            raise ConfigError("This model has no end-of-sequence token, with which a grammar could end its turn.")
        backend = self._hf_tokenizer.backend_tokenizer
        size = max(len(self._tokenizer.pieces), len(self._hf_tokenizer))
        try:
            return LLTokenizer(backend.to_str(), n_vocab=size, eos_token=self.eos_ids)
        except ValueError as error:
            raise ConfigError(f"llguidance cannot read this model's tokenizer: {error}") from error

    def _compile_once(self, rules: GrammarSpec) -> "LLMatcher | str":
        if rules not in self._compiled:
            self._compiled[rules] = self._compile(rules)
            if len(self._compiled) > KEPT:
                del self._compiled[next(iter(self._compiled))]
        return self._compiled[rules]

    def _compile(self, rules: GrammarSpec) -> "LLMatcher | str":
        index = self._index
        from llguidance import LLMatcher, LLParserLimits, regex_to_lark

        try:
            grammar = lark(rules, self._tokenizer.chat.dialect, self._special_id, lambda r: regex_to_lark(r, "d"))
        except (ValueError, RecursionError) as error:
            reason = str(error)
        else:
            limits = LLParserLimits(max_items_in_row=8 * MOST_PROPERTIES, verbose_errors=False)  # 4 an optional key
            matcher = LLMatcher(index, grammar, log_level=0, limits=limits)
            matcher.compute_bitmask()  # this finds a grammar that nothing fits, and every copy inherits its work
            if not matcher.is_error():
                return matcher
            reason = _why(matcher)
        if len(rules.tools) > 1 or (rules.tools and rules.option != "tool_choice"):  # find the tool that is to blame
            for tool in rules.tools:
                if isinstance(refusal := self._compile(GrammarSpec(None, None, (tool,), 1)), str):
                    return refusal
        alone = len(rules.tools) == 1 and rules.option == "tool_choice"
        subject = f"the parameters of the tool {rules.tools[0].name!r}" if alone else f"this {rules.option}"
        return f"The engine cannot enforce {subject}: {reason}"

    def _special_id(self, marker: str) -> int | None:
        token: int | None = self._hf_tokenizer.added_tokens_encoder.get(marker)
        return token if token is not None and self._index.is_special_token(token) else None

    def _spelled(self, tokens: Sequence[int]) -> str:
        return b"".join(self._tokenizer.pieces[token] for token in tokens).decode(errors="replace")


def _why(matcher: "LLMatcher") -> str:
    """llguidance's message, without its quotes from a grammar that the user never wrote."""
    message = matcher.get_error()
    if not message or message.startswith("NoExtension"):
        return "no text fits it."
    if cause := re.search(r"^error: (.*)", message, re.MULTILINE):
        return f"{cause[1]:.300}."
    line = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", message.partition("\n")[0])
    return f"{line.partition('. Enable')[0]:.300}."
