"""How the OpenAI-compatible servers differ. Everything else in this package reads it from here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from scaffolding.errors import ConfigError
from scaffolding.workers.remote.openai import structured as words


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
    properties_route: str | None = None  # where it tells its capacity, and whether its template has tools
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
    images: bool = True  # it takes image parts, and is trusted to refuse them for a model that cannot see
    adapter_model: str = "{adapter}"  # the `model` of a request for an adapter

    tools: bool = True
    # How a call is forced: by the tool's name, or only by "required", with the other tools left out.
    forces_calls: Literal["by name", "required"] | None = "by name"
    grammars: Mapping[str, words.Dialect] = field(default_factory=lambda: {"json_schema": words.standard_schema})
    raw_grammars: bool = False  # they also hold on the completions route
    calls_under_grammar: bool = False  # the model may call a tool instead of writing what the grammar demands
    optional_grammars: bool = False  # it ignores them unless it was started with a backend for them
    lost_keyword: Callable[[str], str | None] | None = None  # finds in a schema what it would not enforce

    @property
    def sampling(self) -> frozenset[str]:
        logprobs = ("logprobs", "top_logprobs") if self.logprobs else ()
        choice = ("tool_choice",) if self.tools else ()
        return frozenset({"stop", *self.options, *self.generation_config, *logprobs, *self.grammars, *choice})


PROFILES: Mapping[str, Profile] = {
    "scaffolding": Profile(
        owner="scaffolding",
        options=_EXTENDED,
        opinionated=True,
        always={"return_token_ids": True},
        keep_stop=_KEEP_STOP,
        continues=_CONTINUE,
        native=True,
        grammars={"json_schema": words.standard_schema, "regex": words.plain_regex},
        raw_grammars=True,
    ),
    "trtllm": Profile(
        owner="tensorrt_llm",
        capacity=256,
        options=_EXTENDED,
        opinionated=True,
        keep_stop=_KEEP_STOP,
        continues="local template",
        forces_calls=None,
        grammars={"json_schema": words.trtllm_schema, "regex": words.trtllm_regex},
        raw_grammars=True,
        optional_grammars=True,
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
        grammars={"json_schema": words.standard_schema, "regex": words.vllm_regex},
        raw_grammars=True,
    ),
    "sglang": Profile(
        owner="sglang",
        capacity=256,
        options=_EXTENDED,
        opinionated=True,
        top_k_off=-1,
        keep_stop={"no_stop_trim": True},
        continues={"continue_final_message": True},
        adapter_model="{model}:{adapter}",
        grammars={"json_schema": words.standard_schema, "regex": words.plain_regex},
    ),
    "llama.cpp": Profile(
        owner="llamacpp",
        capacity=4,
        properties_route="../props",
        keep_alive=False,  # it drops a connection after a stream, without saying that it will
        options=_EXTENDED | {"repetition_penalty": "repeat_penalty"},
        opinionated=True,
        # `Sampling`'s order, and penalties over the whole context rather than its last 64 tokens.
        always={"samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"], "repeat_last_n": -1},
        when_streaming={"stream_options": {"include_usage": True}, "timings_per_token": True},
        # Given a trailing assistant message, it repeats that in a whole reply but not in a stream.
        continues="server template",
        raw_prompts=("text", "token ids", "both at once"),
        forces_calls="required",  # it reads a name as "auto"
        grammars={"json_schema": words.llama_cpp_schema},
        raw_grammars=True,
        lost_keyword=words.lost_on_llama_cpp,
    ),
    "ollama": Profile(owner="library", capacity=8, opinionated=True, continues={}, raw_prompts=(), forces_calls=None),
    "transformers": Profile(
        capacity=8,
        options=_same("temperature", "top_p"),  # it ignores one penalty, and turns the other into a different one
        opinionated=True,
        generation_config=("top_k", "min_p", "repetition_penalty"),
        logprobs=False,
        keep_stop={},
        continues="local template",
        raw_prompts=("text",),
        tools=False,  # it does not tell whether the model's template shows them, or whether it can parse the calls
        images=False,  # it drops them for a text model, and does not tell which kind it has
        grammars={},
    ),
    "openai": Profile(
        capacity=32,
        chat_length="max_completion_tokens",
        grammars={"json_schema": words.openai_schema},
        calls_under_grammar=True,
    ),
    "generic": Profile(),
}


def check_profile(name: object, known: Mapping[str, object]) -> None:
    if name is not None and not (isinstance(name, str) and name in known):
        raise ConfigError(f"profile must be one of {', '.join(known)}; got {name!r:.60}")
