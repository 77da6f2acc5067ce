"""Tasks over any channel that carries bytes: what the Ray and MQTT transports share.

A transport moves opaque messages and says who is there. Everything else is here, or in the scheduler's pool.

On the member:

    async with worker, Host(worker, send) as host:  # send(client, data) queues bytes for that client
        publish(host.hello.encode())                # however clients find members
        host.receive(data)                          # for each message from any client
        await host.drain()                          # on SIGTERM

On the client, in a subclass of `scaffolding.scheduling.cluster.Cluster`:

    proxy = Proxy(Hello.decode(data), send, cluster=self)  # send(data) queues bytes for that member
    await proxy.start()                                    # joins the cluster, and drains and leaves it by itself
    proxy.receive(data)                                    # for each message from that member
    proxy.lose("its last will arrived")                    # when the transport knows that it is dead
    await proxy.close()                                    # for each proxy in `close`, before the connection ends

`send` and `receive` are plain functions, called on the event loop's thread, and never block. The channel may lose,
repeat or delay messages, and should mostly keep their order: one that is overtaken by more than 0.1 s counts as
lost. While it is down, `send` may drop what it is given.

A worker written as `file.py:name` runs a user's file, so only the command line may resolve it, and `workers` may not
import `apps`. `scaffolding.apps.user_code.load(spec)` returns the object: a `Worker`, or a function that makes one.
`join` calls it directly. For a worker in another process, the command line passes the transport a factory, such as
`functools.partial(load, spec)`, which that process calls. Never take a spec from a message.
"""

from scaffolding.workers.distributed.rpc.client import Proxy
from scaffolding.workers.distributed.rpc.messages import MAX_BYTES, Hello, Malformed
from scaffolding.workers.distributed.rpc.server import Host
from scaffolding.workers.distributed.rpc.timeouts import Timing

__all__ = ["MAX_BYTES", "Hello", "Host", "Malformed", "Proxy", "Timing"]
