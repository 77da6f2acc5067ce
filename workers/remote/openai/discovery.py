"""From a URL to the key that it gets, the kind of server behind it, and the model to ask for."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from scaffolding.errors import ConfigError
from scaffolding.workers.remote.client import HttpClient
from scaffolding.workers.remote.credentials import parse_url
from scaffolding.workers.remote.errors import NotFound
from scaffolding.workers.remote.openai.profiles import PROFILES
from scaffolding.workers.remote.openai.schema import ModelCard, ModelList, Offer, parse

_OPENAI = "api.openai.com"


@dataclass(frozen=True)
class Served:
    profile: str
    model: str
    adapters: tuple[str, ...] = ()
    # Only our own server tells these.
    offer: Offer | None = None
    capacity: int | None = None


def client_for(url: str, api_key: str | None, timeout: float, headers: Mapping[str, str] | None) -> HttpClient:
    """Without a key or a password, the environment's key is used: OpenAI's goes to OpenAI alone."""
    parsed = parse_url(url)
    if parsed.path == "/":
        parsed = parsed.with_path("/v1").with_query(parsed.query)
    if api_key is None and not (parsed.user or parsed.password):
        openai_key = os.environ.get("OPENAI_API_KEY") if _is_openai(parsed.scheme, parsed.host) else None
        api_key = openai_key or os.environ.get("SCAFFOLDING_API_KEY")
    return HttpClient(str(parsed), api_key=api_key, timeout=timeout, headers=headers)


async def discover(client: HttpClient, profile: str | None, model: str | None) -> Served:
    """Fill in what the user left out, from the server's list of models."""
    if profile is None and _is_openai(client.url.scheme, client.url.host):
        profile = "openai"
    if profile and model and not PROFILES[profile].native:
        return Served(profile, model)
    try:
        cards = parse(ModelList, await client.get("models"), client.name).data or []
    except NotFound:
        cards = []
    profile = profile or _recognised(cards)
    if PROFILES[profile].native:
        return _ours(client, profile, cards, model)
    model = model or _only_model(client, cards)
    return Served(profile, model, _adapters(cards, model))


def _adapters(cards: list[ModelCard], model: str) -> tuple[str, ...]:
    return tuple(card.id for card in cards if card.parent == model and card.id != model)


def _is_openai(scheme: str, host: str | None) -> bool:
    return scheme == "https" and f".{host}".endswith(f".{_OPENAI}")  # its regional hosts too


def _recognised(cards: list[ModelCard]) -> str:
    for name, profile in PROFILES.items():
        if profile.owner and any(card.owned_by == profile.owner for card in cards):
            return name
    # transformers serve names the model's author as the owner, and adds a status.
    if cards and all(card.status in ({"value": "loaded"}, {"value": "unloaded"}) for card in cards):
        return "transformers"
    return "generic"


def _only_model(client: HttpClient, cards: list[ModelCard]) -> str:
    names = [card.id for card in cards if not card.parent]
    if len(names) == 1:
        return names[0]
    found = f"serves several models ({client.sanitize(', '.join(names))})" if names else "lists no models"
    raise ConfigError(f"{client.name} {found}: check the URL, and name one with model= or --model.")


def _ours(client: HttpClient, profile: str, cards: list[ModelCard], model: str | None) -> Served:
    if not cards or cards[0].capabilities is None:
        raise ConfigError(f"{client.name} does not list its capabilities as scaffolding serve does: check the URL.")
    plain = cards[0]
    if model not in (None, plain.id, *_adapters(cards, plain.id)):
        # A controller spends many samples' tokens on one reply, which no task's max_tokens could account for.
        raise ConfigError(
            f"The model of {client.name} is {client.sanitize(plain.id)}, not {model!r}: leave model out. "
            "To run one of its controllers, use an OpenAI client."
        )
    capacity = plain.capacity if isinstance(plain.capacity, int) else None
    model = model or plain.id
    return Served(profile, model, _adapters(cards, model), parse(Offer, plain.capabilities, client.name), capacity)
