"""`Constraint`: holds a turn's final text to a grammar, and leaves its thought free.

A thought is sampled without a matcher, so it needs no bitmask and no wait for the previous step. A token that would
break the grammar as it closes the thought, or that would end the turn inside it, is rejected afterwards instead.
"""

from collections.abc import Sequence
from dataclasses import replace

from scaffolding.errors import ConfigError
from scaffolding.reasoning.formats import FORMATS, THINK, ThoughtFormat
from scaffolding.reasoning.parser import Part, ReasoningParser
from scaffolding.workers.common.text.detokenizer import TurnStart, Utf8Decoder, decode_bytes
from scaffolding.workers.common.text.tokenizer import Tokenizer
from scaffolding.workers.engine.structured.grammar import GrammarSpec
from scaffolding.workers.engine.structured.matcher import GrammarCompiler, GrammarMatcher

_CLOSED_BY = {tag.lower(): each for each in FORMATS for tag in (each.closer, *each.other_closers)}


class Constraint:
    """One turn's way through its grammars. `matcher` is None while the model thinks."""

    def __init__(self, compiler: GrammarCompiler, tokenizer: Tokenizer, start: TurnStart) -> None:
        self.matcher: GrammarMatcher | None = None
        self.thought: ThoughtFormat = tokenizer.thinking.format or THINK
        self._compiler, self._pieces, self._start = compiler, tokenizer.pieces, start
        self._is_known_to_think = bool(tokenizer.thinking.thinks)
        self._reasoning = ReasoningParser(start.opener, thinks=True)
        self._decoder = Utf8Decoder("surrogateescape")  # so that text converts back to the same bytes
        self._from_closer: GrammarMatcher | None = None  # None once no thought can come
        self._unforced: GrammarMatcher | None = None  # `_from_closer`, while the model is made to close its thought
        self._seen = 0  # how many of the sequence's tokens `_reasoning` has read

    @property
    def in_final_text(self) -> bool:
        """Whether `matcher` holds to the end of the turn, so that only the end tokens need to come to `advance`."""
        return self._from_closer is None and self._unforced is None

    async def begin(self, spec: GrammarSpec, tokens: Sequence[int], turn_start: int) -> None:
        """Compile the grammars that the turn may need, and read the turn so far, which is `tokens[turn_start:]`."""
        compiler, prefix = self._compiler, list(tokens[turn_start:])
        self._seen = len(tokens)
        parts = self._read(decode_bytes(self._pieces, prefix))
        thought = self._reasoning.unclosed if all(part.kind != "final" for part in parts) else None
        closed = None if thought else self._find_closer(parts)
        self.thought = thought or (closed[0] if closed else self.thought)
        has_thought = bool(thought or closed)
        # A model that does not think writes a thought's tags only where its regex asks for them.
        is_spelled = not self._start.may_think and self.thought.opener in (spec.regex or "")
        if is_spelled or not (has_thought or self._start.may_think) or not await self._can_follow(spec, has_thought):
            self.matcher = await compiler.matcher(spec, prefix)
            return
        from_closer = replace(spec, thought=self.thought, begins_at="closer")
        if closed:
            _, markup, rest = closed
            cut, after = self._last_tokens(prefix, len(rest))
            self.matcher = await compiler.matcher(from_closer, compiler.spell(markup, rest[:cut]) + after)
            return
        self._from_closer = await compiler.matcher(from_closer, ())
        if not thought:
            from_start = replace(from_closer, begins_at="turn", blanks_open=self._is_known_to_think)
            self.matcher = await compiler.matcher(from_start, prefix)

    def advance(self, tokens: Sequence[int], token: int) -> bool:
        """Read the token that follows `tokens`. False rejects it, and `matcher` then says what may take its place.

        In a thought, only the end tokens and those that hold the closer's last byte need to come here.
        Raises `WorkerError` if a grammar has failed.
        """
        ends = token in self._compiler.eos_ids
        if self.matcher and ends:
            self.matcher.check_ending()
        if self._unforced:
            self._follow_forced_closer(tokens, token)
            return True
        if self._from_closer is None:
            return True
        parts = self._read(decode_bytes(self._pieces, tokens[self._seen :]))
        self._seen, partial_tag = len(tokens) + 1, self._reasoning.held
        parts += self._read(self._pieces[token])
        if self.matcher:
            if self._reasoning.unclosed is self.thought:
                self.matcher = None
            elif self._reasoning.unclosed or self._reasoning.in_final:
                self._from_closer = None
            return True
        closed, spell = self._find_closer(parts), self._compiler.spell
        if not (closed or ends):
            return True
        from_closer, self._from_closer = self._from_closer, None
        accepted = from_closer.after(spell(*closed[1:])) if closed and not ends else None
        # After a rejection the model has to close its thought, or to finish doing so.
        self.matcher = accepted or from_closer.after(spell(partial_tag)) or from_closer
        self._unforced = from_closer if ends and self.matcher is not from_closer else None
        return accepted is not None

    def _follow_forced_closer(self, tokens: Sequence[int], token: int) -> None:
        """After a quotation mark, say, the closer is only a mention. The model is then still thinking."""
        parts, self._seen = self._read(self._pieces[token]), len(tokens) + 1
        if self._reasoning.unclosed is None:
            self._unforced = None
        elif any(self.thought.closer in part.text for part in parts):
            self.matcher, self._from_closer, self._unforced = None, self._unforced, None

    async def _can_follow(self, spec: GrammarSpec, has_thought: bool) -> bool:
        """Whether any text that fits `spec` can follow a thought. Raises `ConfigError` if the turn can have none."""
        try:
            await self._compiler.compiled(replace(spec, thought=self.thought))
        except ConfigError:
            await self._compiler.compiled(spec)
            if has_thought:
                raise ConfigError(
                    "This regex needs leading whitespace, which the text after a thought never has: "
                    "drop that from the regex, or switch thinking off."
                ) from None
            return False
        return True

    def _read(self, data: bytes) -> list[Part]:
        return self._reasoning.push(self._decoder.decode(data))

    def _find_closer(self, parts: list[Part]) -> tuple[ThoughtFormat, str, bytes] | None:
        """The last closer before the final text: its format, that format's ending up to it, and the bytes after it."""
        end = next((at for at, part in enumerate(parts) if part.kind == "final"), len(parts))
        for at in reversed(range(end)):
            if parts[at].kind != "thought" and (thought := _CLOSED_BY.get(tag := parts[at].text.lower())):
                markup = thought.ending[: thought.ending.lower().index(tag) + len(tag)]
                rest = "".join(part.text for part in parts[at + 1 :]) + self._reasoning.held
                return thought, markup, rest.encode(errors="surrogateescape") + self._decoder.getstate()[0]
        return None

    def _last_tokens(self, tokens: list[int], length: int) -> tuple[int, list[int]]:
        """Split the last `length` bytes of `tokens` into a count of those in a token that they share, and tokens."""
        at = len(tokens)
        while at and len(piece := self._pieces[tokens[at - 1]]) <= length:
            at, length = at - 1, length - len(piece)
        return length, tokens[at:]
