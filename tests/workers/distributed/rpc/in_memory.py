"""A cluster whose members are hosts in this process, behind wires that can misbehave."""

import asyncio
import random

from scaffolding.scheduling.cluster import Cluster
from scaffolding.workers.distributed.rpc import MAX_BYTES, Hello, Host, Proxy, Timing

QUICK = Timing(beat=0.02, silence=0.3, client_silence=0.6, cancel=1)


class Wire:
    """One direction. `loss`, `repeats` and `delays` are shares of the messages; a frozen wire holds them all."""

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
    def __init__(self, worker, timing=QUICK, max_bytes=MAX_BYTES, name=None):
        self.worker, self.options, self.down = worker, {"timing": timing, "max_bytes": max_bytes}, {}
        self.host = Host(worker, lambda client, data: self.down[client].send(data), name=name, **self.options)

    def proxy(self, cluster=None, seed=0, **faults):
        """A new client, with its wires as `up` and `down`."""
        up, down = Wire(2 * seed, **faults), Wire(2 * seed + 1, **faults)
        proxy = Proxy(Hello.decode(self.host.hello.encode()), up.send, cluster=cluster, **self.options)
        up.receive, down.receive = self.host.receive, proxy.receive
        proxy.up, proxy.down, proxy.member = up, down, self
        self.down[proxy.client] = down
        return proxy


class MemoryCluster(Cluster):
    def __init__(self, workers, *, wait=5, timing=QUICK, seed=0, **faults):
        super().__init__(wait=wait)
        self.first, self.timing, self.seed, self.faults, self.proxies = workers, timing, seed, faults, []

    async def add(self, worker):
        member = Member(worker, self.timing, name=f"member {len(self.proxies)}")
        self.proxies.append(proxy := member.proxy(self, 100 * self.seed + len(self.proxies), **self.faults))
        await proxy.start()
        return proxy

    async def start(self):
        for worker in self.first:
            await self.add(worker)
        await self.wait_for_members()

    async def close(self):
        for proxy in self.proxies:
            await proxy.close()
            await proxy.member.host.close()
        await super().close()
