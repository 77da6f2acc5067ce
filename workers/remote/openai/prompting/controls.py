"""Whether a served model thinks, and the server's own spelling of the thinking controls.

No route lists a template's variables, so each is tried on a small chat that the server only renders.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from scaffolding.concurrency import gather_or_cancel
from scaffolding.errors import ConfigError, Outage
from scaffolding.reasoning.formats import ThoughtFormat, format_in, opener_at_end
from scaffolding.types.prompt import Message, ToolCall
from scaffolding.types.sampling import Sampling, template_kwargs
from scaffolding.workers.common.text.thinking import EFFORTS, SWITCHES
from scaffolding.workers.remote.errors import ServerError
from scaffolding.workers.remote.openai.profiles import Profile
from scaffolding.workers.remote.openai.prompting.rendering import Renderer
from scaffolding.workers.remote.probing import ask, ask_if_supported

Variables: TypeAlias = Mapping[str, object]

QUESTION = Message(role="user", content="Why?")
_THOUGHT, _CALL = "<think>Hmm.</think>", ToolCall(id="123456789", name="f", arguments="{}")
# Many templates show an earlier thought only in a turn that has called a tool.
_WITH_THOUGHTS = (
    (QUESTION, Message(role="assistant", content=f"{_THOUGHT}So."), QUESTION),
    (
        QUESTION,
        Message(role="assistant", content=_THOUGHT, tool_calls=(_CALL,)),
        Message(role="tool", content="So.", tool_call_id=_CALL.id),
    ),
)
_TEMPLATE_ERROR = re.compile(r"template|jinja|at row \d+, column", re.IGNORECASE)
# A template ignores the one of these that it lacks. vLLM's and SGLang's reasoning parsers read them too.
_ON, _OFF = ({"enable_thinking": on, "thinking": on} for on in (True, False))


@dataclass(frozen=True, kw_only=True)
class Controls:
    """The thinking controls of one served model. The defaults describe a model whose prompt we cannot see."""

    profile: Profile
    takes_controls: bool = True  # Ollama refuses them for a model that it does not know to think.
    thinks: bool | None = None
    format: ThoughtFormat | None = None
    after_opener: str = ""  # The line break that the template puts there, and that a reasoning parser may strip.
    on: Variables | None = None  # The template's variables that switch thinking, if it is known to have any.
    off: Variables | None = None
    on_by_default: bool = True
    efforts: tuple[str, ...] = ()  # The levels that the template tells apart.

    def check(self, sampling: Sampling, worker: str) -> None:
        """Raise `ConfigError` for a control that a model that thinks would ignore."""
        if self.thinks and sampling.thinking is False and self.off is None:
            advice = "lower reasoning_effort instead" if self.efforts else "drop it, or use another model"
            raise ConfigError(f"{worker} has no switch for thinking=False in its chat template: {advice}.")
        if self.thinks and (effort := _effort(sampling)) and effort not in self.efforts:
            advice = f"it takes {', '.join(self.efforts)}" if self.efforts else "it has no levels, so drop that option"
            raise ConfigError(f"{worker} cannot honour reasoning_effort={effort!r}: {advice}.")

    def fields(self, sampling: Sampling) -> dict[str, Any]:
        """The fields of a chat request for the controls that `sampling` sets."""
        effort, spellings = _effort(sampling), self.profile.controls
        thinking = True if effort else sampling.thinking
        if not self.takes_controls:
            effort = thinking = None
        if "think" in spellings:
            return {} if thinking is None else {"think": effort or thinking}
        if "template" not in spellings:  # OpenAI's newer models think only if they are given an effort.
            return {} if thinking is None else {"reasoning_effort": effort or ("medium" if thinking else "none")}
        variables: dict[str, object] = {}
        if thinking is not None:
            variables |= (self.on if thinking else self.off) or ({} if self.thinks else _ON if thinking else _OFF)
        variables |= ({"reasoning_effort": effort} if effort else {}) | template_kwargs(sampling)
        fields: dict[str, Any] = {"chat_template_kwargs": variables} if variables else {}
        # gpt-oss's prompt comes from no template, so only the request's own field reaches it.
        # Servers refuse a level there that they do not know, though a template may know it.
        level, is_generic = variables.get("reasoning_effort"), self.profile.renderer is None
        if "effort" in spellings and level and (is_generic or level in ("none", *EFFORTS)):
            fields["reasoning_effort"] = level
        elif "effort" in spellings and thinking is False and is_generic:
            fields["reasoning_effort"] = "none"  # An unknown server may take either spelling.
        return fields

    def is_on(self, sampling: Sampling) -> bool:
        """Whether the model is known to begin its turn with a thought."""
        chosen = template_kwargs(sampling)
        if not self.thinks or any(chosen.get(name, ...) == off for name, off in (self.off or {}).items()):
            return False
        if any(chosen.get(name, ...) == on for name, on in (self.on or {}).items()) or _effort(sampling):
            return True
        return self.on_by_default if sampling.thinking is None else sampling.thinking


def _effort(sampling: Sampling) -> str | None:
    return None if sampling.thinking is False else sampling.reasoning_effort


async def probe_controls(found: Controls, renderer: Renderer, default: str, source: str) -> Controls:
    """Complete `found`. `default` is the rendered `QUESTION`, and `source` the template, if the server gives it."""

    async def render(controls: Controls, *chat: Message, **options: Any) -> str | None:
        fields = controls.fields(Sampling(**options))

        async def text() -> str | None:
            try:
                return (await renderer.render(chat or [QUESTION], (), fields)).text
            except ServerError as error:
                if _TEMPLATE_ERROR.search(str(error).partition(" answered ")[2]):  # llama.cpp reports it with a 500.
                    return None
                raise

        try:
            return await ask_if_supported(text)  # A template may raise for a value that it does not know.
        except Outage as error:
            if not isinstance(error.__cause__, ServerError):
                raise
        # This chat has got a 500 several times. It is the cause if it gets another just after a plain chat has worked.
        await ask(lambda: renderer.render([QUESTION], (), {}))
        with suppress(ServerError):
            return await text()
        return None

    switches: list[tuple[Variables, Variables]] = [(_ON, _OFF)]
    if "template" in found.profile.controls:
        switches += [({name: on}, {name: off}) for name, (on, off) in SWITCHES.items() if name not in _ON]
    for on, off in switches:
        trial = replace(found, on=on, off=off)
        with_thought, without = await render(trial, thinking=True), await render(trial, thinking=False)
        # Ollama's gpt-oss prompt changes with `think`, and the model thinks all the same.
        if with_thought and without and with_thought != without and "Valid channels: analysis" not in without:
            found = replace(trial, on_by_default=default != without)
            break

    levels = (*EFFORTS, "unheard_of")
    *texts, unknown = await gather_or_cancel(render(found, reasoning_effort=level) for level in levels)
    if len({*texts, unknown} - {None}) > 1 or (any(texts) and default not in texts and found.on is None):
        # GLM's template takes a level that it does not know for its highest.
        known = zip(EFFORTS, texts, strict=True)
        found = replace(found, efforts=tuple(e for e, text in known if text and (text != unknown or e in text.lower())))
    if found.off is None and found.efforts == ("high",):  # Mistral's template has only this level and "none".
        trial = replace(found, on={"reasoning_effort": "high"}, off={"reasoning_effort": "none"})
        if without := await render(trial, thinking=False):
            found = replace(trial, on_by_default=default != without)

    shown = [default, await render(found, thinking=True), await render(found, thinking=False)]
    shown += [*[await render(found, *chat) for chat in _WITH_THOUGHTS], source]
    format = next(filter(None, map(format_in, filter(None, shown))), None)
    after_opener = "\n" if format and any(f"{format.opener}\n" in text for text in shown if text) else ""
    thinks = bool(found.off or found.efforts or opener_at_end(default)) or None
    return replace(found, format=format, after_opener=after_opener, thinks=thinks)
