"""Whether a model thinks and in which format, and the chat template's own spelling of the thinking controls."""

import json
import logging
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from scaffolding.errors import ConfigError
from scaffolding.reasoning.formats import FORMATS, ThoughtFormat, format_in, opener_at_end
from scaffolding.types.sampling import THINKING_CONTROLS, Sampling

log = logging.getLogger("scaffolding")

TEMPLATE_OPTIONS = THINKING_CONTROLS | {"chat_template_kwargs"}  # the `Sampling` options that `variables` honours

# The variables that switch thinking, with their values for on and off. The first that a template heeds is used.
SWITCHES: dict[str, tuple[object, object]] = {
    "enable_thinking": (True, False),  # Qwen, GLM, Gemma 4, Nemotron and most others
    "thinking": (True, False),  # DeepSeek-V3.1, Kimi, Granite
    "thinking_mode": ("thinking", "chat"),  # DeepSeek-V4
    "reasoning": (True, False),  # Command A
    "thinking_budget": (-1, 0),  # Seed-OSS
}
_EFFORT_VARIABLES = "reasoning_effort", "reasoning_strength"
_EFFORT_FLAGS = {"low": "low_effort", "medium": "medium_effort"}  # Nemotron's, where "high" is the absence of both
EFFORTS = "minimal", "low", "medium", "high", "xhigh", "max"
# Phi-4-mini-reasoning and Kimi-VL-Thinking write their tags as ordinary text, so only the name gives them away.
_THINKING_NAME = re.compile(r"think|reason|qwq|\br1\b", re.IGNORECASE)


class Thinking:
    """What a tokenizer and its chat template show of a model's thinking.

    Templates do not declare their variables, so each is tried on a small chat. `processor` is a vision-language
    model's, whose template is then used. `name` is the model's id or folder.
    """

    def __init__(self, hf_tokenizer: Any, *, processor: Any = None, name: str = "") -> None:
        self._renderer = processor or hf_tokenizer
        self._question = [{"type": "text", "text": "Why?"}] if processor else "Why?"
        source = self._renderer.chat_template or ""
        self._source = "".join(source.values()) if isinstance(source, dict) else source
        added = hf_tokenizer.added_tokens_decoder.values()
        tokens = {token.content for token in added if re.fullmatch(r"[^\w\s].+[^\w\s]", token.content)}
        formats = [*filter(None, [format_in(self._source)]), *(each for each in FORMATS if _has_tags(tokens, each))]
        self.formats = tuple(dict.fromkeys(formats))  # Nearly always there is one at most.
        self.format = formats[0] if formats else None
        # The special tokens in the formats' tags. Unlike all others, they belong in a turn's text.
        tags = [tag for each in formats for tag in each.tags]
        special = (token.content for token in added if token.special and token.content in tokens)
        self.special_tokens = frozenset(token for token in special if any(token in tag for tag in tags))

        self._on, self._off = self._find_switch()
        self._effort = next(
            (each for each in _EFFORT_VARIABLES if self._heeds(each, "none", *EFFORTS, given=self._on)), None
        )
        # Some templates print "none" as they do any other effort, but one that knows it has it in its source.
        none: dict[str, object] = {"reasoning_effort": "none"}
        if not self._off and self._effort and re.search("""["']none["']""", self._source) and self._render(none):
            self._off = none
            self._on = {"reasoning_effort": "high"} if self._render({}) == self._render(self._off) else {}

        # Many models that never think share a tokenizer or a template with one that does.
        self.thinks: bool | None = False
        if self._off or self._effort or opener_at_end(self._render({}) or ""):
            self.thinks = True
        elif self.format or _THINKING_NAME.search(name.rstrip("/").rpartition("/")[2]):
            self.thinks = None
        self._variables = lru_cache(maxsize=64)(self._derive_variables)
        self.is_on = lru_cache(maxsize=64)(self._is_on)

    def variables(self, sampling: Sampling) -> str | None:
        """The template's variables for `sampling`, as JSON text that can key a cache, or None if there are none.

        Raises `ConfigError` for a control that a model that thinks cannot honour.
        """
        if sampling.thinking is None and sampling.reasoning_effort is None:
            return sampling.chat_template_kwargs
        return self._variables(sampling.thinking, sampling.reasoning_effort, sampling.chat_template_kwargs)

    def _is_on(self, variables: str | None) -> bool:
        """Whether the model may begin its turn with a thought, when the template gets these variables."""
        if not self._off:
            return self.thinks is not False
        given = json.loads(variables or "{}")
        text = self._render(given)
        return text != self._render(given | self._off) and text != self._render(self._off)

    def _derive_variables(self, thinking: bool | None, effort: str | None, explicit: str | None) -> str | None:
        if not self.thinks:
            if self.thinks is None and (thinking is False or effort):
                log.warning("This model's chat template has no thinking controls, so any thought is left as it is.")
            return explicit
        variables: dict[str, object] = {}
        if thinking is False:
            if not self._off:
                advice = "lower reasoning_effort instead" if self._effort else "drop it, or use another model"
                raise ConfigError(f"This model's chat template has no switch for thinking=False: {advice}.")
            variables |= self._off
        elif effort is None:
            variables |= self._on
        else:
            variables |= self._on | self._for_effort(effort)
        variables |= json.loads(explicit or "{}")
        return json.dumps(variables, sort_keys=True) if variables else None

    def _for_effort(self, effort: str) -> dict[str, object]:
        if (variables := self._try_effort(effort)) is not None:
            return variables
        known = ", ".join(each for each in EFFORTS if self._try_effort(each) is not None)
        advice = f"it takes {known}" if known else "it has no levels of effort, so drop that option"
        raise ConfigError(f"This model's chat template cannot honour reasoning_effort={effort!r}: {advice}.")

    def _try_effort(self, effort: str) -> dict[str, object] | None:
        if self._effort is None:
            flags = {level: flag for level, flag in _EFFORT_FLAGS.items() if self._heeds(flag, True, False)}
            return {flags[effort]: True} if effort in flags else {} if flags and effort == "high" else None
        text, unknown = (self._render(self._on | {self._effort: each}) for each in (effort, "unheard_of"))
        # GLM's template takes a level that it does not know for its highest.
        if text is None or (text == unknown and effort not in text.lower()):
            return None
        return {self._effort: effort}

    def _find_switch(self) -> tuple[dict[str, object], dict[str, object]]:
        for variable, (on, off) in SWITCHES.items():
            if self._heeds(variable, on, off):
                return {variable: on}, {variable: off}
        return {}, {}

    def _heeds(self, variable: str, *values: object, given: Mapping[str, object] | None = None) -> bool:
        """Whether the template accepts at least two of `values`, or one beside its default, and tells them apart."""
        if variable not in self._source:
            return False
        given = given or {}
        texts = {self._render({**given, variable: value}) for value in values} | {self._render(given)}
        return len(texts - {None}) > 1

    def _render(self, variables: Mapping[str, object]) -> str | None:
        chat = [{"role": "user", "content": self._question}]
        options = {**variables, "tokenize": False, "add_generation_prompt": True}
        try:
            return str(self._renderer.apply_chat_template(chat, **options))
        except Exception:  # A template is arbitrary Jinja code, so unexpected input can raise any error.
            return None


def _has_tags(tokens: set[str], thought_format: ThoughtFormat) -> bool:
    return all(any(token in tag for token in tokens) for tag in (thought_format.opener, thought_format.closer))


def turn_so_far(prompt: str, prefix: str, opener: str = "") -> str:
    """The text that follows a rendered `prompt` when `prefix` is continued, such that the thought has one opener.

    `opener` is `GenerateTask.thought_opener`, which another model's template may have written.
    """
    if not (written := opener_at_end(prompt)):
        return prefix if prefix.lstrip().startswith(opener) else opener + prefix
    if not prefix.lstrip().startswith(written):
        return prefix
    return prefix.lstrip().removeprefix(written).removeprefix(prompt[len(prompt.rstrip()) :])
