"""Pydantic models of the response fields that we read. A server may omit most of them, or send null."""

from typing import Annotated, Any, TypeVar

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from scaffolding.errors import WorkerError

M = TypeVar("M", bound=BaseModel)


def parse(model_class: type[M], reply: Any, worker_name: str) -> M:
    """Validate a decoded response, or raise a `WorkerError` that quotes none of its text."""
    try:
        return model_class.model_validate(reply)
    except ValidationError as error:
        fault = error.errors()[0]
        # Only the start of the path is shown: it holds our field names, while a later key may be the server's text.
        where = ".".join(map(str, fault["loc"][:4])) or "the whole of it"
        raise WorkerError(f"{worker_name} sent a reply of an unexpected shape ({where}: {fault['msg']}).") from None


class ServerCapabilities(BaseModel):
    """What our own server lists as a model's `capabilities`."""

    continuation: bool = False
    score: bool = False
    tools: bool = False
    images: bool = False
    score_images: bool = False
    sampling: frozenset[str] = frozenset()
    thinks: bool | None = None
    defaults: dict[str, float] = {}  # The options that its operator has set.


class ModelCard(BaseModel):
    """One entry of /v1/models."""

    id: str
    owned_by: Any = None
    parent: Any = None  # For a LoRA adapter, this is the id of its base model.
    status: Any = None
    root: Any = None  # What vLLM or SGLang has loaded under this name.
    meta: Any = None  # llama.cpp's facts about its weights.
    # Our server sends `ServerCapabilities` and an int here. Other servers use the same names for other things.
    capabilities: Any = None
    capacity: Any = None
    context: Annotated[Any, Field(validation_alias=AliasChoices("max_model_len", "context_length"))] = None
    top_provider: Any = None  # OpenRouter's holds `max_completion_tokens`.


class ModelList(BaseModel):
    data: list[ModelCard] | None = None


class ChatTemplateCaps(BaseModel):
    supports_tools: bool = True


class Modalities(BaseModel):
    vision: bool = True


class GenerationSettings(BaseModel):
    params: dict[str, Any] = {}


class LlamaCppProps(BaseModel):
    """The response of llama.cpp's /props."""

    total_slots: PositiveInt | None = None
    chat_template_caps: ChatTemplateCaps = Field(default_factory=ChatTemplateCaps)
    modalities: Modalities = Field(default_factory=Modalities)
    chat_template: str = ""
    default_generation_settings: GenerationSettings = GenerationSettings()


class ServerVersion(BaseModel):
    """The response of /version."""

    version: str = ""


class PromptTokensDetails(BaseModel):
    cached_tokens: NonNegativeInt | None = None


class CompletionTokensDetails(BaseModel):
    reasoning_tokens: NonNegativeInt | None = None


class Usage(BaseModel):
    prompt_tokens: NonNegativeInt | None = None
    completion_tokens: NonNegativeInt | None = None
    prompt_tokens_details: PromptTokensDetails | None = None
    completion_tokens_details: CompletionTokensDetails | None = None
    lower_bound: bool = False  # Only our own server sends this.


class Timings(BaseModel):
    """The running token counts that llama.cpp sends with each event."""

    cache_n: int = 0
    prompt_n: int = 0  # This excludes the cached tokens.
    predicted_n: int = 0


class TokenLogprob(BaseModel):
    token: str
    logprob: float | None  # null stands for minus infinity, which JSON cannot express.
    raw: Annotated[list[Annotated[int, Field(ge=0, le=255)]] | None, Field(alias="bytes")] = None
    top_logprobs: list["TokenLogprob"] | None = None


class Logprobs(BaseModel):
    """The chat route sends `content`, and the completions route sends the three parallel lists."""

    content: list[TokenLogprob] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class FunctionDelta(BaseModel):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class ToolCallDelta(BaseModel):
    index: int | None = None
    id: str | None = None
    function: FunctionDelta = FunctionDelta()


class ContentPart(BaseModel):
    """Mistral's API sends a thought as a part of type "thinking", which holds text or further parts."""

    type: str = "text"
    text: Annotated[str | None, Field(validation_alias=AliasChoices("text", "refusal"))] = None
    thinking: Annotated[
        "str | list[ContentPart] | None", Field(validation_alias=AliasChoices("thinking", "reasoning", "summary"))
    ] = None


class ChatMessage(BaseModel):
    tool_calls: list[ToolCallDelta] | None = None
    content: str | list[ContentPart] | None = None
    refusal: str | None = None
    reasoning: Annotated[
        str | None, Field(validation_alias=AliasChoices("reasoning", "reasoning_text", "thinking"))
    ] = None
    reasoning_content: str | None = None


class CompletionChoice(BaseModel):
    message: ChatMessage | None = None
    delta: ChatMessage | None = None
    text: str | None = None
    logprobs: Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: Annotated[Any, Field(validation_alias=AliasChoices("stop_reason", "matched_stop"))] = None
    token_ids: tuple[int, ...] | None = None
    prefix_token_ids: tuple[int, ...] | None = None
    thought_opener: str | None = None


class CompletionChunk(BaseModel):
    """A whole response, or one event of a stream."""

    model: Any = None
    choices: list[CompletionChoice] | None = None
    usage: Usage | None = None
    timings: Timings | None = None
