"""The base class of `OpenAIWorker` and `RemoteRewardWorker`."""

from collections.abc import Mapping
from typing import Any

from scaffolding.types.base import check_count, check_type
from scaffolding.worker import Worker
from scaffolding.workers.remote.client import HttpClient
from scaffolding.workers.remote.openai.identity import ServedIdentity
from scaffolding.workers.remote.openai.protocol.request import checked_extra_body


class ServedModelWorker(Worker):
    """A worker for a model behind an OpenAI-compatible server. It owns the HTTP client.

    A subclass's `start` opens the client, and sets `_name`, `_model` and `_identity` from what it discovers.
    """

    _identity: ServedIdentity

    def __init__(
        self,
        client: HttpClient,
        profile: str | None,
        model: str | None,
        capacity: int | None,
        extra_body: Mapping[str, Any] | None,
    ) -> None:
        check_type("model", model, str, optional=True)
        if capacity is not None:
            check_count("capacity", capacity)
        self._client = client
        self._extra_body = checked_extra_body(extra_body)
        self._requested = profile, model  # Discovery fills in whichever is None.
        self._capacity = capacity
        self._name, self._model = client.name, model

    @property
    def name(self) -> str:
        return self._name

    async def model_identity(self) -> dict[str, str]:
        return await self._identity.read()

    async def close(self) -> None:
        await self._client.close()
