"""A scripted model, a proxy that disturbs requests to it, and `scaffolding eval` as a child process. All on loopback.

Both servers are plain asyncio streams, so that the proxy can break a response at any byte.
"""

import asyncio
import json
import random
import re
import socket
import struct
import sys
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

FAULTS = ("429", "429 with Retry-After", "500", "502", "503", "reset", "stall", "stall in a stream", "torn stream")
STALL_SECONDS = 3  # The worker's `timeout`. By default a stall takes minutes to notice.
VOTERS = 8


async def read_message(reader: asyncio.StreamReader) -> tuple[bytes, bytes]:
    head = await reader.readuntil(b"\r\n\r\n")
    length = re.search(rb"(?i)content-length: (\d+)", head)
    return head, await reader.readexactly(int(length[1])) if length else b""


def response(status: int, body: str, kind: str = "application/json", headers: str = "") -> bytes:
    return f"HTTP/1.1 {status} -\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n{headers}\r\n{body}".encode()


def refusal(status: int, retry_after: int | None = None) -> bytes:
    body = json.dumps({"error": {"message": "Try again later."}})
    return response(status, body, headers=f"Retry-After: {retry_after}\r\n" if retry_after else "")


async def model(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """A sample follows from its seed, and is right 40% of the time, so one lost sample often changes a vote."""
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            head, body = await read_message(reader)
            if head.startswith(b"GET"):
                writer.write(response(200, json.dumps({"data": [{"id": "scripted"}]})))
                continue
            request = json.loads(body)
            number, seed = int(request["messages"][0]["content"].split()[2]), request["seed"]
            answer = 2 * number + (0, 0, 1, 2, 3)[seed % 5]
            pieces = [f"Draft {seed}.", " The answer is ", *str(answer)]
            events: list[Any] = [{"choices": [{"delta": {"content": piece}}]} for piece in pieces]
            events.append({"choices": [{"delta": {}, "finish_reason": "stop"}]})
            events.append({"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": len(pieces)}})
            stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
            writer.write(response(200, stream, "text/event-stream"))
    writer.close()


class Proxy:
    """`choose` is called for each request, and gives one of `FAULTS` or None."""

    def __init__(self, upstream: int, choose: Callable[[], str | None], seed: int) -> None:
        self.port = 0
        self.served = 0  # samples that it has passed on whole
        self.faults: Counter[str] = Counter()
        self._upstream, self._choose, self._random = upstream, choose, random.Random(seed)
        self._clients: set[asyncio.StreamWriter] = set()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}/v1"

    async def start(self) -> None:
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", self.port, backlog=1024)
        self.port = self._server.sockets[0].getsockname()[1]

    def stop(self) -> None:
        self._server.close()
        for client in self._clients:
            client.transport.abort()

    async def _relay(self, reader: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        self._clients.add(client)
        replies, upstream = await asyncio.open_connection("127.0.0.1", self._upstream)
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                request = b"".join(await read_message(reader))
                if fault := self._choose():
                    self.faults[fault] += 1
                if fault and fault[:3].isdigit():
                    client.write(refusal(int(fault[:3]), 1 if "Retry-After" in fault else None))
                    continue
                upstream.write(request)
                head, body = await read_message(replies)
                if fault is None:
                    self.served += request.startswith(b"POST")
                    client.write(head + body)
                    continue
                if fault == "reset":
                    linger = struct.pack("ii", 1, 0)
                    client.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                elif fault != "stall":  # Without its length, only the text shows that the body is cut.
                    unframed = re.sub(rb"Content-Length: \d+", b"Connection: close", head)
                    client.write(unframed + body[: self._random.randrange(len(body) - 2)])
                if fault.startswith("stall"):
                    await reader.read()
                break
        self._clients.discard(client)
        client.close()
        upstream.close()


@asynccontextmanager
async def proxied(choose: Callable[[], str | None], seed: int = 0) -> AsyncIterator[Proxy]:
    server = await asyncio.start_server(model, "127.0.0.1", 0, backlog=1024)
    proxy = Proxy(server.sockets[0].getsockname()[1], choose, seed)
    await proxy.start()
    try:
        yield proxy
    finally:
        proxy.stop()
        server.close()


def write_questions(folder: Path, samples: int) -> None:
    rows = (
        {"question": f"What is {number} doubled?", "answer": str(2 * number)} for number in range(samples // VOTERS)
    )
    (folder / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


async def start_eval(folder: Path, out: str, worker: str) -> asyncio.subprocess.Process:
    command = ["eval", "questions.jsonl", "--out", out, "--worker", worker, "--controller", f"vote(n={VOTERS})"]
    with (folder / f"{out}.log").open("a") as log:
        return await asyncio.create_subprocess_exec(
            sys.executable, "-m", "scaffolding", *command, "--seed", "1", cwd=folder, stdout=log, stderr=log
        )


def read_rows(folder: Path, out: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / out / "results.jsonl").read_text().splitlines()]
