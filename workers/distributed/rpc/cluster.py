"""`RpcCluster`, which holds its members to one model once a store has asked for that model's identity."""

from contextlib import suppress

from scaffolding.concurrency import gather_or_cancel
from scaffolding.errors import ConfigError, WorkerUnavailable
from scaffolding.scheduling.cluster import Cluster
from scaffolding.worker import Worker
from scaffolding.workers.common.identity import Identity, changes


class RpcCluster(Cluster):
    """A member's name for its model is not enough: one that starts later may have loaded overwritten weights."""

    _identity: Identity | None = None

    async def model_identity(self) -> Identity:
        async def check(member: Worker) -> None:
            with suppress(WorkerUnavailable):  # It is checked again before its first task.
                await self._check_model(member)

        if self._identity is None:
            self._identity = await self._call(lambda member: member.model_identity(), repeatable=lambda: True)
        await gather_or_cancel(map(check, self.members))
        return self._identity

    async def _check_model(self, member: Worker) -> None:
        if self._identity and (found := changes(self._identity, await member.model_identity())):
            raise ConfigError(
                f"{member.name} runs another model than the rest of {self.name} did: {'; '.join(found)}. "
                "Stop it, or restore its model."
            )

    async def close(self) -> None:
        self._identity = None
        await super().close()
