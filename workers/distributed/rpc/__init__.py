"""An RPC protocol for running tasks on a worker in another process, over any channel that carries bytes.

A member of a cluster runs an `RpcServer` in front of its worker. The client has an `RpcClient` for each member, which
the scheduler uses like any other worker. The protocol handles batching, streaming, cancellation and heartbeats. A
transport, such as Ray or MQTT, only discovers members and carries their messages.

On the member:

    async with worker, RpcServer(worker, send) as server:  # send(client_id, data) queues bytes for that client
        publish(server.hello.encode())                     # wherever clients look for members
        server.receive(data)                               # for each message from any client
        await server.drain()                               # on SIGTERM

On the client, in a subclass of `scaffolding.scheduling.cluster.Cluster`:

    client = RpcClient(Hello.decode(data), send, cluster=self)  # send(data) queues bytes for that member
    await client.start()                                        # joins the cluster, and later leaves it by itself
    client.receive(data)                                        # for each message from that member
    client.mark_lost("its last will arrived")                   # when the transport knows that the member is dead
    await client.close()                                        # in the cluster's `close`, while still connected

`send` and `receive` are plain functions that run on the event loop's thread and never block. The channel may lose,
repeat, delay or reorder messages. One that is overtaken by more than 0.1 s counts as lost. While the channel is down,
`send` may drop what it is given.

A `file.py:name` spec runs a user's code, so only the command line resolves it, with `scaffolding.apps.user_code.load`.
For a worker in another process, it gives the transport a factory such as `functools.partial(load, spec)`, which that
process calls. Never take a spec from a message.
"""

from scaffolding.workers.distributed.rpc.client import RpcClient
from scaffolding.workers.distributed.rpc.messages import MAX_FRAME_BYTES, Hello, MalformedMessage, VersionMismatch
from scaffolding.workers.distributed.rpc.server import RpcServer
from scaffolding.workers.distributed.rpc.timeouts import Timeouts

__all__ = ["MAX_FRAME_BYTES", "Hello", "MalformedMessage", "RpcClient", "RpcServer", "Timeouts", "VersionMismatch"]
