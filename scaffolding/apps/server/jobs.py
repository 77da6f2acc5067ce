"""Turns a parsed request into a `Job`: it resolves the model name, and enforces the operator's limits."""

import math
import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from scaffolding.answers import Calls, Json, Kind
from scaffolding.apps.controller_specs import CONTROLLERS, parse_controller
from scaffolding.apps.server.errors import ApiError, invalid
from scaffolding.apps.server.protocol.requests import ChatCompletionRequest, GenerationRequest
from scaffolding.apps.server.settings import ServerSettings
from scaffolding.controllers import Agent, Refine
from scaffolding.errors import ConfigError
from scaffolding.runtime.context import Controller
from scaffolding.types.candidate import Candidate
from scaffolding.types.prompt import Prompt, ToolCall, with_instruction
from scaffolding.types.sampling import Sampling, merged


@dataclass(frozen=True)
class Job:
    body: GenerationRequest
    controller: Controller | None  # It is None for plain generation.
    starts: list[Prompt | Candidate]  # Each choice has a prompt to answer or a candidate to continue.
    sampling: Sampling
    seed: int
    samples: int
    kind: Kind  # The kind decides how a controller extracts and compares answers.
    max_tool_calls: int | None  # This limits the tool calls in one choice.


class _FirstToolCall(Calls):
    """Compares samples by their first tool call only, for `parallel_tool_calls=false`."""

    def _of_calls(self, tool_calls: Sequence[ToolCall]) -> str | None:
        return super()._of_calls(tool_calls[:1])


def plan(body: GenerationRequest, settings: ServerSettings, base_model: str, adapters: Collection[str] = ()) -> Job:
    """Build the job for a request, or raise `ApiError`. `base_model` is the name that selects plain generation."""
    controller = controller_named(body.model, settings, base_model, adapters)
    sampling = merged(settings.sampling, body.sampling() | _adapter(body, adapters))
    if controller and sampling.logprobs:
        raise invalid(f"logprobs come with plain generation only: ask the model {base_model!r}.", "logprobs")
    samples = body.choices * math.prod(widths(controller))
    if samples > settings.max_samples:
        message = f"The request takes more than the limit of {settings.max_samples:,} samples; nested counts multiply."
        raise ApiError(400, "too_many_samples", message, param="model" if controller else "n")
    if samples * sampling.max_tokens > settings.budget_tokens:
        message = (
            f"Samples times max_tokens is limited to {settings.budget_tokens:,}: "
            f"lower max_tokens to {settings.budget_tokens // samples:,}, or take fewer samples."
        )
        raise ApiError(400, "too_many_tokens", message, param="max_tokens")
    starts = body.starts()
    if controller and settings.instruction:
        starts = [_with_instruction(start, settings.instruction) for start in starts]
    # A 53-bit seed survives clients that read JSON numbers as doubles.
    seed = secrets.randbits(53) if body.seed is None else body.seed
    # Output that follows a schema is compared as JSON. The operator's own JSON kind stays, as it may name a field.
    kind = Json() if sampling.json_schema and not isinstance(settings.kind, Json) else settings.kind
    max_tool_calls = None
    if isinstance(body, ChatCompletionRequest) and body.tools and body.tool_choice != "none":
        kind, max_tool_calls = (Calls(kind), None) if body.parallel_tool_calls else (_FirstToolCall(kind), 1)
    starts = [start for start in starts for _ in range(body.n)]
    return Job(body, controller, starts, sampling, seed, samples, kind, max_tool_calls)


def _adapter(body: GenerationRequest, adapters: Collection[str]) -> dict[str, str]:
    if body.adapter is not None and body.adapter not in adapters:
        raise invalid(f"There is no adapter {body.adapter!r:.80}. Those in /v1/models have a parent.", "adapter")
    if body.model not in adapters:
        return {}
    if body.adapter not in (None, body.model):
        raise invalid("model and adapter name different adapters: send one of them.", "adapter")
    return {"adapter": body.model}


def controller_named(
    model: str, settings: ServerSettings, base_model: str, adapters: Collection[str] = ()
) -> Controller | None:
    """Return the controller that a request's `model` names, or None for plain generation.

    A client's text reaches only the spec parser, which cannot load code or read a file.
    """
    if model in settings.controllers:
        return settings.controllers[model]
    if model == base_model or model in adapters:
        return None
    try:
        controller = parse_controller(model)
    except ConfigError as error:
        if "(" in model:
            raise invalid(str(error), "model") from None
        message = f"There is no model {model!r:.80}. Use a name from /v1/models, or a spec such as vote(n=8)."
        raise ApiError(404, "model_not_found", message, param="model") from None
    if len(widths(controller)) > settings.max_depth:
        message = f"This server nests at most {settings.max_depth} controllers."
        raise ApiError(400, "spec_too_deep", message, param="model")
    return controller


def check_servable(settings: ServerSettings) -> None:
    """Refuse at startup any settings under which every request would fail."""
    if settings.sampling.max_tokens > settings.budget_tokens:
        raise ConfigError(f"--budget-tokens is below --max-tokens, which is {settings.sampling.max_tokens:,}.")
    for name, controller in settings.controllers.items():
        if (samples := math.prod(widths(controller))) > settings.max_samples:
            raise ConfigError(f"The controller {name!r:.60} takes {samples:,} samples: raise --max-samples.")


def check_names(settings: ServerSettings, base_model: str, adapters: Collection[str]) -> None:
    """Refuse a name that is shared by the base model, a controller or an adapter."""
    if base_model in settings.controllers:
        raise ConfigError(f"{base_model!r} names both the model and a controller: rename one of them.")
    for name in adapters:
        if name == base_model or name in settings.controllers or name.partition("(")[0].strip() in CONTROLLERS:
            other = "the model" if name == base_model else "a controller"
            raise ConfigError(f"{name!r:.60} names both an adapter and {other}: rename the adapter.")


def widths(controller: object) -> list[int]:
    """Return the fan-out of each nested controller, outermost first. Their product estimates a request's samples.

    A search counts as its `n`, however many steps it takes.
    """
    inner = getattr(controller, "controller", None)
    if isinstance(controller, Refine):
        return [2 * controller.rounds + 1, *widths(inner)]
    if isinstance(controller, Agent):
        return [controller.max_turns, *widths(inner)]
    if isinstance(n := getattr(controller, "n", None), int):
        return [n, *widths(inner)]
    return [] if inner is None else [1, *widths(inner)]


def _with_instruction(start: Prompt | Candidate, instruction: str) -> Prompt | Candidate:
    if isinstance(start, Candidate):
        return start.model_copy(update={"prompt": _with_instruction(start.prompt, instruction)})
    return with_instruction(start, instruction) if start.messages else start
