"""How the OpenAI-compatible servers differ. Everything else in this package reads it from here."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from scaffolding.errors import ConfigError


def _same(*options: str) -> dict[str, str]:
    return dict(zip(options, options, strict=True))


_STANDARD = _same("temperature", "top_p", "presence_penalty", "frequency_penalty")
_EXTENDED = _STANDARD | _same("top_k", "min_p", "repetition_penalty", "ignore_eos")
_KEEP_STOP = {"include_stop_str_in_output": True}
_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}


@dataclass(frozen=True, kw_only=True)
class Profile:
    """The defaults are the plain chat protocol."""

    owner: str | None = None  # the `owned_by` in its list of models that gives it away
    capacity: int = 64
    slots_route: str | None = None  # where it tells its own capacity
    keep_alive: bool = True

    # `Sampling` options and their names on the wire.
    options: Mapping[str, str] = field(default_factory=_STANDARD.copy)
    # Its own defaults, or the model's, cut the distribution, so even the values that do nothing are sent.
    opinionated: bool = False
    top_k_off: int = 0
    generation_config: tuple[str, ...] = ()  # options that it takes only inside that JSON string
    chat_length: str = "max_tokens"
    logprobs: bool = True
    always: Mapping[str, Any] = field(default_factory=dict)  # fields of every request
    when_streaming: Mapping[str, Any] = field(default_factory=lambda: {"stream_options": {"include_usage": True}})

    # The fields that make it keep a matched stop string. Without a way, it is not told of stop strings: we hang up.
    keep_stop: Mapping[str, Any] | None = None
    # How a chat turn is continued: by sending it with these fields, or as raw text after the chat template, which
    # the server applies or we do.
    continues: Mapping[str, Any] | Literal["server template", "local template"] | None = None
    raw_prompts: tuple[Literal["text", "token ids", "both at once"], ...] = ("text", "token ids")
    native: bool = False  # ours: it lists its capabilities, and exchanges prefixes and token ids

    @property
    def sampling(self) -> frozenset[str]:
        logprobs = ("logprobs", "top_logprobs") if self.logprobs else ()
        return frozenset({"stop", *self.options, *self.generation_config, *logprobs})


PROFILES: Mapping[str, Profile] = {
    "scaffolding": Profile(
        owner="scaffolding",
        options=_EXTENDED,
        opinionated=True,
        always={"return_token_ids": True},
        keep_stop=_KEEP_STOP,
        continues=_CONTINUE,
        native=True,
    ),
    "trtllm": Profile(
        owner="tensorrt_llm",
        capacity=256,
        options=_EXTENDED,
        opinionated=True,
        keep_stop=_KEEP_STOP,
        continues="local template",
    ),
    "vllm": Profile(
        owner="vllm",
        capacity=256,
        options=_EXTENDED,
        opinionated=True,
        top_k_off=-1,
        when_streaming={"stream_options": {"include_usage": True, "continuous_usage_stats": True}},
        keep_stop=_KEEP_STOP,
        continues=_CONTINUE,
    ),
    "sglang": Profile(
        owner="sglang",
        capacity=256,
        options=_EXTENDED,
        opinionated=True,
        top_k_off=-1,
        keep_stop={"no_stop_trim": True},
        continues={"continue_final_message": True},
    ),
    "llama.cpp": Profile(
        owner="llamacpp",
        capacity=4,
        slots_route="../props",
        keep_alive=False,  # it drops a connection after a stream, without saying that it will
        options=_EXTENDED | {"repetition_penalty": "repeat_penalty"},
        opinionated=True,
        # `Sampling`'s order, and penalties over the whole context rather than its last 64 tokens.
        always={"samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"], "repeat_last_n": -1},
        when_streaming={"stream_options": {"include_usage": True}, "timings_per_token": True},
        # Given a trailing assistant message, it repeats that in a whole reply but not in a stream.
        continues="server template",
        raw_prompts=("text", "token ids", "both at once"),
    ),
    "ollama": Profile(owner="library", capacity=8, opinionated=True, continues={}, raw_prompts=()),
    "transformers": Profile(
        capacity=8,
        options=_same("temperature", "top_p"),  # it ignores one penalty, and turns the other into a different one
        opinionated=True,
        generation_config=("top_k", "min_p", "repetition_penalty"),
        logprobs=False,
        keep_stop={},
        continues="local template",
        raw_prompts=("text",),
    ),
    "openai": Profile(capacity=32, chat_length="max_completion_tokens"),
    "generic": Profile(),
}


def check_profile(name: object, known: Mapping[str, object]) -> None:
    if name is not None and not (isinstance(name, str) and name in known):
        raise ConfigError(f"profile must be one of {', '.join(known)}; got {name!r:.60}")
