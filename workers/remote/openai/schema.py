"""The parts of servers' replies that we read. A server may leave any of them out, or send null."""

from typing import Annotated, Any, TypeVar

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from scaffolding.errors import WorkerError

M = TypeVar("M", bound=BaseModel)


def parse(shape: type[M], reply: Any, sender: str) -> M:
    try:
        return shape.model_validate(reply)
    except ValidationError as error:
        fault = error.errors()[0]
        # The path's first steps are our own field names, where a later one may be the server's text.
        where = ".".join(map(str, fault["loc"][:4])) or "the whole of it"
        raise WorkerError(f"{sender} sent a reply of an unexpected shape ({where}: {fault['msg']}).") from None


class Offer(BaseModel):
    continuation: bool = False
    score: bool = False
    tools: bool = False
    images: bool = False
    score_images: bool = False
    sampling: frozenset[str] = frozenset()


class ModelCard(BaseModel):
    id: str
    owned_by: Any = None
    parent: Any = None  # set for an adapter
    status: Any = None
    # Ours gives an `Offer` and a count. Other servers use these names for other things.
    capabilities: Any = None
    capacity: Any = None


class ModelList(BaseModel):
    data: list[ModelCard] | None = None


class TemplateAbilities(BaseModel):
    supports_tools: bool = True


class Modalities(BaseModel):
    vision: bool = True


class Properties(BaseModel):
    """What llama.cpp tells of itself."""

    total_slots: PositiveInt | None = None
    chat_template_caps: TemplateAbilities = TemplateAbilities()
    modalities: Modalities = Modalities()


class Rendered(BaseModel):
    prompt: str


class PromptDetails(BaseModel):
    cached_tokens: NonNegativeInt | None = None


class Usage(BaseModel):
    prompt_tokens: NonNegativeInt | None = None
    completion_tokens: NonNegativeInt | None = None
    prompt_tokens_details: PromptDetails | None = None


class Timings(BaseModel):
    """llama.cpp's running counts."""

    cache_n: int = 0
    prompt_n: int = 0  # without the cached tokens
    predicted_n: int = 0


class Token(BaseModel):
    token: str
    logprob: float | None  # null stands for minus infinity, which JSON lacks
    raw: Annotated[list[Annotated[int, Field(ge=0, le=255)]] | None, Field(alias="bytes")] = None
    top_logprobs: list["Token"] | None = None


class Logprobs(BaseModel):
    """`content` is the chat route's shape, and the parallel lists are the completion route's."""

    content: list[Token] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class Function(BaseModel):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class CallPiece(BaseModel):
    index: int | None = None
    id: str | None = None
    function: Function = Function()


class Turn(BaseModel):
    tool_calls: list[CallPiece] | None = None
    content: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class Choice(BaseModel):
    message: Turn | None = None
    delta: Turn | None = None
    text: str | None = None
    logprobs: Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: Annotated[Any, Field(validation_alias=AliasChoices("stop_reason", "matched_stop"))] = None
    token_ids: tuple[int, ...] | None = None
    prefix_token_ids: tuple[int, ...] | None = None


class Chunk(BaseModel):
    """A whole reply, or one event of a stream."""

    choices: list[Choice] | None = None
    usage: Usage | None = None
    timings: Timings | None = None
