"""A cluster whose members are RPC servers in this process, behind channels that can lose, repeat and delay messages."""

import asyncio
import random

from scaffolding.workers.distributed.rpc import MAX_FRAME_BYTES, Hello, RpcClient, RpcServer, Timeouts
from scaffolding.workers.distributed.rpc.cluster import RpcCluster

QUICK = Timeouts(heartbeat=0.02, silence=0.3, client_silence=0.6, cancel=1)


class Channel:
    """One direction. `loss`, `repeats` and `delays` are fractions of the messages. A frozen channel holds them all."""

    def __init__(self, seed=0, loss=0.0, repeats=0.0, delays=0.0):
        self.rng, self.loss, self.repeats, self.delays = random.Random(seed), loss, repeats, delays
        self.receive = None
        self.sent = []
        self.held = None
        self.drops = lambda data: False

    def send(self, data):
        self.sent.append(data)
        if self.held is not None:
            self.held.append(data)
        elif not self.drops(data) and self.rng.random() >= self.loss:
            loop = asyncio.get_running_loop()
            for _ in range(1 + (self.rng.random() < self.repeats)):
                if self.rng.random() < self.delays:
                    loop.call_later(self.rng.choice([0.001, 0.01, 0.15]), self.receive, data)
                else:
                    loop.call_soon(self.receive, data)

    def freeze(self):
        self.held = []

    def thaw(self):
        held, self.held = self.held, None
        for data in held:
            self.send(data)


class Member:
    def __init__(self, worker, timeouts=QUICK, max_bytes=MAX_FRAME_BYTES, name=None):
        self.worker, self.options, self.down = worker, {"timeouts": timeouts, "max_bytes": max_bytes}, {}
        self.server = RpcServer(worker, lambda client, data: self.down[client].send(data), name=name, **self.options)

    def client(self, cluster=None, seed=0, **faults):
        """A new client of this member. Its channels are its attributes `up` and `down`."""
        up, down = Channel(2 * seed, **faults), Channel(2 * seed + 1, **faults)
        client = RpcClient(Hello.decode(self.server.hello.encode()), up.send, cluster=cluster, **self.options)
        up.receive, down.receive = self.server.receive, client.receive
        client.up, client.down, client.member = up, down, self
        self.down[client.client_id] = down
        return client


class MemoryCluster(RpcCluster):
    def __init__(self, workers, *, wait=5, timeouts=QUICK, seed=0, **faults):
        super().__init__(wait=wait)
        self.first, self.timeouts, self.seed, self.faults, self.clients = workers, timeouts, seed, faults, []

    async def add(self, worker):
        member = Member(worker, self.timeouts, name=f"member {len(self.clients)}")
        self.clients.append(client := member.client(self, 100 * self.seed + len(self.clients), **self.faults))
        await client.start()
        return client

    async def start(self):
        for worker in self.first:
            await self.add(worker)
        await self.wait_for_members()

    async def close(self):
        for client in self.clients:
            await client.close()
            await client.member.server.close()
        await super().close()
