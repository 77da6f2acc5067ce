"""Server discovery: which kind of server is behind a URL, and which model to request."""

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass

from scaffolding.errors import ConfigError
from scaffolding.workers.remote.client import HttpClient
from scaffolding.workers.remote.credentials import parse_url
from scaffolding.workers.remote.errors import NotFound
from scaffolding.workers.remote.keys import is_openai
from scaffolding.workers.remote.openai.profiles import PROFILES
from scaffolding.workers.remote.openai.protocol.schema import ModelCard, ModelList, ServerCapabilities, parse
from scaffolding.workers.remote.probing import ask, ask_if_supported

_OLLAMA_NAME = re.compile(r"(?:[^/]+/)?(?P<owner>[^/]+)/[^/:]+:[^/:]+")  # [host/]owner/model:tag


@dataclass(frozen=True)
class ServerInfo:
    profile: str
    model: str
    adapters: tuple[str, ...] = ()
    # Only our own server reports these two.
    capabilities: ServerCapabilities | None = None
    capacity: int | None = None
    context: int | None = None  # The limit on a prompt and its answer together, in tokens, if the server lists it.
    output_limit: int | None = None  # Likewise on the answer alone.
    round_trip: float = 0.0  # The seconds that the server took to list its models.
    cards: list[ModelCard] | None = None  # None if the list has not been read.


def client_for(url: str, api_key: str | None, timeout: float | None, headers: Mapping[str, str] | None) -> HttpClient:
    parsed = parse_url(url)
    if parsed.path == "/":
        parsed = parsed.with_path("/v1").with_query(parsed.query)
    return HttpClient(str(parsed), api_key=api_key, timeout=timeout, headers=headers)


async def discover(client: HttpClient, profile: str | None, model: str | None) -> ServerInfo:
    """Find the profile and the model from /v1/models, unless the user gave both."""
    if profile is None and is_openai(client.name):
        profile = "openai"
    if profile and model and not PROFILES[profile].native:
        return ServerInfo(profile, model)
    began = time.monotonic()
    try:
        cards = parse(ModelList, await ask(lambda: client.get("models")), client.name).data or []
    except NotFound:
        cards = []
    round_trip = time.monotonic() - began
    profile = profile or await _detect_profile(client, cards)
    if PROFILES[profile].native:
        return _native_server_info(client, profile, cards, model)
    model = model or _only_model(client, cards)
    card = next((card for card in cards if card.id == model), ModelCard(id=model))
    output_limit = card.top_provider.get("max_completion_tokens") if isinstance(card.top_provider, dict) else None
    return ServerInfo(
        profile,
        model,
        _adapters(cards, model),
        context=_positive(card.context),
        output_limit=_positive(output_limit),
        round_trip=round_trip,
        cards=cards,
    )


def _positive(number: object) -> int | None:
    return number if isinstance(number, int) and number > 0 else None


def _adapters(cards: list[ModelCard], model: str) -> tuple[str, ...]:
    return tuple(card.id for card in cards if card.parent == model and card.id != model)


async def _detect_profile(client: HttpClient, cards: list[ModelCard]) -> str:
    for name, profile in PROFILES.items():
        if profile.owned_by and any(card.owned_by == profile.owned_by for card in cards):
            return name
    # transformers serve puts the model's author in `owned_by`, so it is recognised by its `status` field.
    if cards and all(card.status in ({"value": "loaded"}, {"value": "unloaded"}) for card in cards):
        return "transformers"
    # Ollama puts a model's namespace there, and gateways name models in the same way.
    if cards and all((found := _OLLAMA_NAME.fullmatch(card.id)) and found["owner"] == card.owned_by for card in cards):
        match await ask_if_supported(lambda: client.get("../api/version")):
            case {"version": str()}:
                return "ollama"
    return "generic"


def _only_model(client: HttpClient, cards: list[ModelCard]) -> str:
    names = [card.id for card in cards if not card.parent]
    if len(names) == 1:
        return names[0]
    found = f"serves several models ({client.sanitize(', '.join(names))})" if names else "lists no models"
    raise ConfigError(f"{client.name} {found}: check the URL, and name one with model= or --model.")


def _native_server_info(client: HttpClient, profile: str, cards: list[ModelCard], model: str | None) -> ServerInfo:
    if not cards or cards[0].capabilities is None:
        raise ConfigError(f"{client.name} does not list its capabilities as scaffolding serve does: check the URL.")
    base = cards[0]
    if model not in (None, base.id, *_adapters(cards, base.id)):
        # The server lists its controllers as models too. One spends many samples' tokens on a reply, so a task's
        # max_tokens, on which budgets rely, would not bound it.
        raise ConfigError(
            f"The model of {client.name} is {client.sanitize(base.id)}, not {model!r}: leave model out. "
            "To run one of its controllers, use an OpenAI client."
        )
    capacity = base.capacity if isinstance(base.capacity, int) else None
    model = model or base.id
    listed = parse(ServerCapabilities, base.capabilities, client.name)
    return ServerInfo(profile, model, _adapters(cards, model), listed, capacity, cards=cards)
