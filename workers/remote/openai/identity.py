"""Which model a server runs, and whether that is still the one with which the worker started."""

import asyncio
import re

from pydantic import BaseModel

from scaffolding.errors import NoAccess, WorkerUnavailable
from scaffolding.workers.common.identity import REPLYING_MODEL, Identity, changes
from scaffolding.workers.remote.client import HttpClient
from scaffolding.workers.remote.openai.discovery import ServerInfo
from scaffolding.workers.remote.openai.protocol.schema import M, ModelCard, ModelList, parse
from scaffolding.workers.remote.probing import ask_if_supported

_LOADS_ON_DEMAND = {"ollama", "transformers", "openai"}  # These serve models that they do not list under that name.
_ROUTER = re.compile(r"\b(?:auto|router)\b")  # Whoever asks for such a model wants several.
# A gateway's deployments of one model differ in a provider before its name, or a date after it.
_PROVIDER_OR_DATE = re.compile(r"^.*/|-\d{4}-?\d\d-?\d\d$")


def _plain(model: str) -> str:
    return _PROVIDER_OR_DATE.sub("", model).lower()


class _NativeIdentity(BaseModel):
    identity: dict[str, str]


class _OllamaTag(BaseModel):
    name: str
    digest: str


class _OllamaTags(BaseModel):
    models: list[_OllamaTag]


class ServedIdentity:
    """`role` is the one that our own server is asked about."""

    def __init__(self, client: HttpClient, info: ServerInfo, role: str) -> None:
        self._client, self._info, self._role = client, info, role
        self._listed = self._from_cards(info.cards) if info.cards else {}
        self._files: Identity | None = None  # A server may have to hash its weights, so only stores ask for this.
        self._replied_as: dict[str | None, str] = {}  # The `model` of the first reply, by adapter.
        self._checked = client.outages
        self._checking = asyncio.Lock()
        self._failure: WorkerUnavailable | None = None

    async def read(self) -> Identity:
        if self._info.cards is None and not self._listed and self._files is None:
            self._listed = await self._read_listed()
        if self._files is None:
            self._files = await self._read_files()
        if self._info.capabilities and (self._files or self._role == "reward"):
            return self._files  # Our server's name is its generator's, and may hold an address.
        identity = {"served model": self._info.model} | self._listed | self._files
        if (replied := self._replied_as.get(None)) and not (
            self._info.capabilities or _ROUTER.search(self._info.model)
        ):
            identity[REPLYING_MODEL] = self._client.sanitize(_plain(replied))
        return identity

    async def check(self) -> None:
        """Call this before each request. After an outage it raises if the server has come back with another model."""
        outages, earlier_failure = self._client.outages, self._failure
        if outages == self._checked or not self._listed:
            return
        async with self._checking:
            if (failure := self._failure) and failure is not earlier_failure:  # It has just been tried.
                raise type(failure)(str(failure), retry_after=failure.retry_after)
            if self._checked >= outages:
                return
            try:
                listed = await self._read_listed()
                files = await self._read_files() if self._files else {}
            except WorkerUnavailable as error:
                self._failure = error
                raise
            if found := changes(self._listed, listed) + changes(self._files or {}, files):
                raise self._changed("; ".join(found))
            if listed:
                self._checked = self._client.outages

    def check_reply(self, model: str, adapter: str | None) -> None:
        """A gateway may fall back to another model, and a restart may fall between two requests."""
        first = self._replied_as.setdefault(adapter, model)
        if first == model or _ROUTER.search(self._info.model):
            return
        if _plain(first) != _plain(model):
            raise self._changed(f"its replies came from {first!r}, and now from {model!r}")

    def _changed(self, how: str) -> NoAccess:
        client = self._client
        return NoAccess(f"{client.name} now runs another model: {client.sanitize(how)}. Restore it, or start again.")

    async def _read_listed(self) -> Identity:
        listing = await self._get("models", ModelList)
        return self._from_cards(listing.data) if listing and listing.data else {}

    def _from_cards(self, cards: list[ModelCard]) -> Identity:
        info, clean = self._info, self._client.sanitize
        bases = [card for card in cards if not card.parent]
        # llama.cpp answers to any name.
        only = bases[0] if len(bases) == 1 and info.profile not in _LOADS_ON_DEMAND else ModelCard(id=info.model)
        card = next((card for card in cards if card.id == info.model), only)
        meta = card.meta if isinstance(card.meta, dict) else {}
        parts = {
            "served model": card.id,
            "model root": card.root,
            "base model": next((each.root for each in bases if each.id == card.parent), None),
            "parameters": meta.get("n_params"),
            "bytes of weights": meta.get("size"),
            **{f"adapter root {each.id}": each.root for each in cards if each.parent == card.id},
        }
        return {clean(part): clean(value) for part, value in parts.items() if value}

    async def _read_files(self) -> Identity:
        info = self._info
        if info.capabilities:
            reply = await self._get(f"identity/{self._role}", _NativeIdentity, slow=True)
            parts = dict(reply.identity) if reply else {}
            if parts and info.cards and info.model != info.cards[0].id:
                parts["served adapter"] = info.model
            return {self._client.sanitize(part): self._client.sanitize(value) for part, value in parts.items()}
        if info.profile == "ollama" and (tags := await self._get("../api/tags", _OllamaTags)):
            for tag in tags.models:
                if tag.name in (info.model, f"{info.model}:latest"):
                    return {"digest": self._client.sanitize(tag.digest)}
        return {}

    async def _get(self, path: str, shape: type[M], *, slow: bool = False) -> M | None:
        client = self._client

        async def get() -> M:
            watch = client.traffic.watch(is_silent=True) if slow else None
            return parse(shape, await client.get(path, watch), client.name)

        return await ask_if_supported(get)
