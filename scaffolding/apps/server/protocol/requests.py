"""The request bodies of /v1/chat/completions, /v1/completions and /v1/score."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeAlias

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from scaffolding.apps.server.errors import invalid
from scaffolding.apps.server.protocol.base import FailFastList, StrictModel, TokenIds
from scaffolding.apps.server.protocol.parts import (
    ChatMessage,
    ChatTool,
    Reasoning,
    ResponseFormat,
    messages_of,
    thinking_of,
    tool_choice_of,
)
from scaffolding.errors import ConfigError
from scaffolding.reasoning.formats import FORMATS
from scaffolding.types.candidate import Candidate
from scaffolding.types.prompt import Prompt, as_prompt
from scaffolding.types.sampling import Sampling

MAX_MESSAGES = 4096
MAX_TOOLS = 128
MAX_STOPS = 64
MAX_STOP_LENGTH = 256  # characters
_Stops: TypeAlias = Annotated[
    FailFastList[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], Field(max_length=MAX_STOPS)
]


def _known_opener(opener: str) -> str:
    if opener and not any(opener in (each.opener, *each.other_openers) for each in FORMATS):
        raise ValueError("Give the thought_opener that came with the turn's choice")
    return opener


_Opener: TypeAlias = Annotated[str, AfterValidator(_known_opener)]


class _StreamOptions(StrictModel):
    include_usage: bool = False


class GenerationRequest(StrictModel):
    """The fields that chat completions and text completions share."""

    model: str
    n: int = Field(default=1, ge=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    user: str | None = None  # This identifies the end user, and is ignored.

    # `Sampling` validates these fields. The extra bounds here are beyond any real use, and keep a model's arithmetic
    # from overflowing.
    max_tokens: int | None = None
    temperature: float | None = Field(default=None, le=100)
    top_p: float | None = None
    top_k: int | None = Field(default=None, lt=2**31)
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None
    stop: _Stops = Field(default=[])
    stop_in_thought: _Stops = Field(default=[])
    regex: str | None = None
    adapter: str | None = None
    response_format: ResponseFormat | None = None

    # Each kind of client has its own spelling of the controls of thinking.
    thinking: Annotated[bool | None, BeforeValidator(thinking_of)] = None
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    reasoning: Reasoning = Reasoning()
    chat_template_kwargs: dict[str, Any] | None = None

    include_stop_str_in_output: bool = False
    return_token_ids: bool = False
    prefix_token_ids: TokenIds | None = None
    thought_opener: _Opener = ""  # that of the turn which the request continues
    will_continue: bool = False  # The client will continue the reply, so a remote worker must return it exactly.

    @field_validator("stop", "stop_in_thought", mode="before")
    @classmethod
    def _one_or_many(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    # Those that are left out differ by route, or depend on another field.
    @field_validator(
        *Sampling.model_fields.keys() - {"logprobs", "top_logprobs", "stop_in_thought"}, check_fields=False
    )
    @classmethod
    def _check_sampling_field(cls, value: Any, info: ValidationInfo) -> Any:
        """Validate one sampling field by itself, so that the error's `param` can name it."""
        try:
            Sampling(**{str(info.field_name): value})
        except ConfigError as error:
            raise invalid(f"{str(error).removeprefix('Sampling.')}.", info.field_name) from None
        return value

    def sampling(self) -> dict[str, Any]:
        """Return the fields of `Sampling` that the request sets."""
        fields = {name: getattr(self, name) for name in self.model_fields_set & Sampling.model_fields.keys()}
        if not set(self.stop_in_thought) <= set(self.stop):
            raise invalid("Each string of stop_in_thought must also be in stop.", "stop_in_thought")
        fields.pop("reasoning_effort", None)  # "none" is no level of effort, but the switch.
        fields |= {option: value for option, (_, value) in self._thinking_controls().items()}
        schema = self.response_format.required_schema() if self.response_format else None
        return fields if schema is None else fields | {"json_schema": schema}

    def spellings(self) -> dict[str, str]:
        """Return the field that sets each option of `sampling`."""
        fields = {option: option for option in self.sampling()}
        fields |= {"json_schema": "response_format"} if "json_schema" in fields else {}
        return fields | {option: field for option, (field, _) in self._thinking_controls().items()}

    def _thinking_controls(self) -> dict[str, tuple[str, object]]:
        """Return the field and the value of each of `thinking` and `reasoning_effort` that the request sets."""
        efforts = {"reasoning_effort": self.reasoning_effort, "reasoning.effort": self.reasoning.effort}
        switches = {
            "thinking": self.thinking,
            "enable_thinking": self.enable_thinking,
            "reasoning.enabled": self.reasoning.enabled,
        } | {field: False for field, effort in efforts.items() if effort == "none"}
        controls = {"thinking": _agreed(switches), "reasoning_effort": _agreed(efforts)}
        return {option: given for option, given in controls.items() if given and given[1] != "none"}

    @property
    def choices(self) -> int:
        return self.n

    def starts(self) -> list[Prompt | Candidate]:
        """Return the prompts to answer, or the partial assistant turns to continue."""
        raise NotImplementedError

    def _start(self, prompt: Prompt, prefix: str | None) -> Prompt | Candidate:
        prompt, ids = as_prompt(prompt), self.prefix_token_ids
        if prefix is None and ids:
            raise invalid("prefix_token_ids needs the text of the turn that it continues.", "prefix_token_ids")
        if not (prefix or ids or self.thought_opener):
            return prompt
        return Candidate(
            prompt=prompt,
            text=prefix or "",
            thought_opener=self.thought_opener,
            token_ids=tuple(ids) if ids else None,
            tokens=len(ids or ()),
        )


def _agreed(values: Mapping[str, object]) -> tuple[str, object] | None:
    """Return the first field that is set, and its value. They all spell one control, so they must not differ."""
    given = [(field, value) for field, value in values.items() if value is not None]
    for field, value in given[1:]:
        if value != given[0][1]:
            raise invalid(f"{given[0][0]} and {field} disagree: send one of them.", field)
    return given[0] if given else None


class ChatCompletionRequest(GenerationRequest):
    messages: FailFastList[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: int = 0
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    tools: FailFastList[ChatTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Annotated[str, BeforeValidator(tool_choice_of)] = "auto"
    parallel_tool_calls: bool = True
    separate_reasoning: bool = True  # If false, as in SGLang, `content` is the whole turn with its tags.

    def sampling(self) -> dict[str, Any]:
        fields = super().sampling()
        # This asks for nothing, so a worker without tool support can serve it.
        if self.tool_choice == "none" and not self.tools:
            del fields["tool_choice"]
        if self.max_completion_tokens is None:
            return fields
        if self.max_tokens not in (None, self.max_completion_tokens):
            raise invalid("max_tokens and max_completion_tokens disagree: send one of them.", "max_tokens")
        return fields | {"max_tokens": self.max_completion_tokens}

    def starts(self) -> list[Prompt | Candidate]:
        if self.add_generation_prompt == self.continue_final_message:
            message = "add_generation_prompt must be false with continue_final_message, and true without."
            raise invalid(message, "add_generation_prompt")
        messages = messages_of(self.messages)
        tools = [tool.spec() for tool in self.tools]
        if not self.continue_final_message:
            return [self._start(Prompt(messages, tools=tools), None)]
        last = messages.pop()
        if last.role != "assistant" or last.tool_calls:
            raise invalid("continue_final_message needs a last message of the assistant, in text alone.", "messages")
        if self.messages[-1].reasoning_content or self.messages[-1].reasoning:
            message = (
                "A turn is continued exactly as it was written, which reasoning_content cannot show: "
                "put the thought in content, with the model's own tags, as separate_reasoning=false returns it."
            )
            raise invalid(message, "messages")
        return [self._start(Prompt(messages, tools=tools), last.content)]


class CompletionRequest(GenerationRequest):
    prompt: str | TokenIds | FailFastList[str] | FailFastList[TokenIds]
    prefix: str | None = None
    logprobs: int | None = Field(default=None, ge=0, le=20)

    def sampling(self) -> dict[str, Any]:
        asked = {} if self.logprobs is None else {"logprobs": True, "top_logprobs": self.logprobs}
        return super().sampling() | asked

    @property
    def choices(self) -> int:
        return self.n * len(self._prompts())

    def starts(self) -> list[Prompt | Candidate]:
        prompts = self._prompts()
        if len(prompts) > 1 and (self.prefix or self.prefix_token_ids):
            raise invalid("A prefix continues one prompt, and this request has several.", "prefix")
        return [self._start(_raw(prompt), self.prefix) for prompt in prompts]

    def _prompts(self) -> list[Any]:
        prompt = self.prompt
        return prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]


class ScoringRequest(StrictModel):
    messages: FailFastList[ChatMessage] | None = Field(default=None, max_length=MAX_MESSAGES)
    prompt: str | TokenIds | None = None
    text: str
    thought_opener: _Opener = ""
    model: str | None = None

    def candidate(self) -> Candidate:
        if self.messages is not None and self.prompt is None:
            prompt = Prompt(messages_of(self.messages))
        elif self.prompt is not None and self.messages is None:
            prompt = _raw(self.prompt)
        else:
            raise invalid("Send exactly one of messages and prompt.", "messages")
        return Candidate(prompt=as_prompt(prompt), text=self.text, thought_opener=self.thought_opener)


def _raw(prompt: str | list[int]) -> Prompt:
    return Prompt(text=prompt) if isinstance(prompt, str) else Prompt(token_ids=prompt)
