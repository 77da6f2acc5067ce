"""Connections, limits, and where secrets go."""

import asyncio
import logging
import os
import ssl
import sys
import time
import traceback
from contextlib import asynccontextmanager
from email.utils import formatdate
from subprocess import PIPE, STDOUT

import pytest

from scaffolding import ConfigError, PromptError, Scaffold, WorkerError, WorkerUnavailable
from scaffolding.concurrency import cancel_and_wait
from scaffolding.controllers import MajorityVote
from scaffolding.workers import OpenAIWorker
from scaffolding.workers.remote import client
from scaffolding.workers.remote.errors import retry_after
from scaffolding.workers.remote.keys import EnvironmentKeys

from tests.support import need_program, until
from tests.support.scripts import forever
from tests.support.servers import free_port
from tests.workers.remote.stub import exchange, piece, pieces_of, refusal, stub, task, text_of, web, whole

KEY = "sk-0123456789abcdef"


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    for name in ("OPENAI_API_KEY", "SCAFFOLDING_API_KEY"):
        monkeypatch.delenv(name, raising=False)


@asynccontextmanager
async def raw(reply):
    """A server that answers every request with these bytes and closes. Yields its address and the heads it got."""
    heads = []

    async def answer(reader, writer):
        heads.append((await reader.readuntil(b"\r\n\r\n")).decode())
        writer.write(reply)
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", heads


@asynccontextmanager
async def opened(url, **options):
    http = client.HttpClient(url, **options)
    await http.open()
    try:
        yield http
    finally:
        await http.close()


async def get(url, **options):
    async with opened(url, **options) as http:
        return await http.get("models")


async def output_of(*command, **env):
    process = await asyncio.create_subprocess_exec(*command, stdout=PIPE, stderr=STDOUT, env=os.environ | env)
    return (await process.communicate())[0].decode()


@pytest.mark.parametrize(
    "reply",
    [
        b"HTTP/1.0 200 OK\r\n\r\n[1]",
        b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\n[1]",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n[\r\n2\r\n1]\r\n0\r\n\r\n",
    ],
)
async def test_every_framing_is_read(reply):
    async with raw(reply) as (address, _):
        assert await get(f"http://{address}") == [1]


@pytest.mark.parametrize(
    "reply",
    [
        b"",
        b"SSH-2.0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n[1]",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\n[1]\r\n",
    ],
)
async def test_a_broken_connection_is_a_passing_fault_and_is_not_retried_here(reply):
    async with raw(reply) as (address, heads), opened(f"http://{address}?pin=4711", api_key=KEY) as http:
        with pytest.raises(WorkerUnavailable, match="connection") as caught:
            await http.post("completions", {})
    assert [head.split()[1] for head in heads] == ["/completions?pin=4711"]
    assert "4711" not in str(caught.value)
    assert (caught.value.__cause__, caught.value.__context__) == (None, None)  # aiohttp's error holds the key.


async def test_a_server_that_is_not_there():
    with pytest.raises(WorkerUnavailable, match=r"connection to http://127.0.0.1:\d+/v1 failed"):
        await OpenAIWorker(f"http://127.0.0.1:{free_port()}").__aenter__()


async def test_https_is_not_downgraded():
    async with stub(None) as server:
        with pytest.raises(ConfigError, match="secure connection"):
            await get(server.url.replace("http:", "https:"))
    assert not server.requests


async def test_a_certificate_is_verified(tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    request += " -addext subjectAltName=IP:127.0.0.1"
    await output_of(need_program("openssl"), *request.split(), "-out", certificate, "-keyout", key)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    async with stub(lambda _: "It is 4", ssl_context=context) as server:
        with pytest.raises(ConfigError, match="CERTIFICATE_VERIFY_FAILED"):
            await get(server.url)
        assert not server.requests
        # aiohttp reads the trusted certificates on import, so trusting this one takes a new process.
        ask = ("-m", "scaffolding", "ask", "Q?", "--worker", server.url, "--controller", "sample")
        assert "It is 4" in await output_of(sys.executable, *ask, SSL_CERT_FILE=str(certificate))


async def test_the_environments_proxy_is_used_except_on_loopback(monkeypatch):
    async with raw(b"HTTP/1.0 200 OK\r\n\r\n[1]") as (address, heads), stub(None) as server:
        monkeypatch.setenv("http_proxy", f"http://me:pw@{address}")
        monkeypatch.setenv("no_proxy", "other.invalid")
        assert await get("http://model.invalid/v1") == [1]
        assert "data" in await get(server.url)
    (head,) = heads
    assert head.lower().startswith("get http://model.invalid/v1/models http/1.1\r\nhost: model.invalid\r\n")
    assert "proxy-authorization: Basic bWU6cHc=" in head


async def test_https_goes_through_a_tunnel_so_the_proxy_sees_no_key(monkeypatch):
    async with raw(b"HTTP/1.0 407 Who Are You\r\n\r\n") as (address, heads):
        monkeypatch.setenv("https_proxy", f"http://me:proxy-password@{address}")
        monkeypatch.setenv("no_proxy", "other.invalid")
        with pytest.raises(WorkerUnavailable, match="407") as caught:
            await get(f"https://model.invalid/v1?key={KEY}", api_key=KEY, headers={"api-key": KEY})
    assert heads[0].startswith("CONNECT model.invalid:443 ")
    assert "proxy-authorization: Basic bWU6cHJveHktcGFzc3dvcmQ=" in heads[0]
    assert KEY not in heads[0]
    assert "proxy-password" not in str(caught.value)


async def test_no_cookie_and_no_netrc_login_is_sent(tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine localhost login me password from-netrc")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    # aiohttp's usual jar ignores cookies from an IP address, so the server is called by name.
    async with (
        stub(lambda _: web.json_response({}, headers={"Set-Cookie": "a=b"})) as server,
        opened(server.url.replace("127.0.0.1", "localhost")) as http,
    ):
        for _ in range(2):
            await http.post("completions", {})
    assert [name for name in ("Cookie", "Authorization") if name in server.requests[1].headers] == []


async def test_a_connection_that_the_server_closed_while_idle_is_not_reused():
    async with stub(lambda _: "x") as server, opened(server.url) as http:
        await http.post("completions", {})
        server.requests[0].transport.close()
        await until(lambda: server.requests[0].transport is None)
        await asyncio.sleep(0.01)  # The client reads the end of the stream on a later turn of the loop.
        assert await http.post("completions", {}) == whole("x")


async def test_a_cancelled_upload_is_cut_short_and_does_not_hold_up_closing():
    size, connected = 2**25, asyncio.get_running_loop().create_future()
    async with await asyncio.start_server(lambda *streams: connected.set_result(streams), "127.0.0.1", 0) as server:
        async with opened(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}") as http:
            posting = asyncio.create_task(http.post("completions", {"prompt": "x" * size}))
            reader, writer = await connected
            await reader.readuntil(b"xxx")  # The server then stops reading.
            posting.cancel()
            await asyncio.wait([posting])
        assert len(await reader.read()) < size / 2
        writer.close()


async def test_requests_in_flight_are_not_limited_by_the_pool():
    async with stub(forever) as server, opened(server.url) as http:
        posts = [asyncio.create_task(http.post("completions", {})) for _ in range(101)]  # aiohttp's default is 100.
        await until(lambda: server.in_flight == 101)
        await cancel_and_wait(posts)
        await until(lambda: server.in_flight == 0)


@pytest.mark.parametrize(("profile", "connections"), [("generic", 1), ("llama.cpp", 4)])
async def test_connections_are_kept_where_the_server_allows_it(profile, connections):
    def script(body):
        return [piece("x", "stop"), b"data: [DONE]\n\n"] if body.get("stream") else "x"

    async with stub(script) as server, OpenAIWorker(server.url, profile=profile, model="m", capacity=1) as worker:
        for stream in (False, True, True, False):
            await pieces_of(worker, task(stream=stream))
    assert len({id(request.protocol) for request in server.requests}) == connections


async def test_large_replies_and_streams_are_read_whole():
    text = "word " * 400_000
    for reply in (whole(text), [piece(text, "stop")]):
        deltas, _ = await exchange(reply, task(stream=True))
        assert text_of(deltas) == text


@pytest.mark.parametrize("stream", [False, True])
async def test_a_reply_without_end_is_refused(stream, monkeypatch):
    monkeypatch.setattr(client, "MAX_RESPONSE_BYTES", 2**20)
    with pytest.raises(WorkerError, match="more than 1 MiB"):
        await exchange([b"data: ", *[b"x" * 2**16] * 10_000], task(stream=stream))


@pytest.mark.parametrize(
    "body",
    [
        {"error": {"message": "too long", "code": "context_length_exceeded"}},
        {"message": "too long", "type": "BadRequestError", "code": "context_length_exceeded"},
        {"object": "error", "message": "too long for the model's maximum context length"},
    ],
)
async def test_a_prompt_that_is_too_long(body):
    with pytest.raises(PromptError, match="400: too long"):
        await exchange(web.json_response(body, status=400), task())


async def test_text_that_is_not_unicode():
    with pytest.raises(PromptError, match="Unicode"):
        await exchange(whole("x"), task("\ud83d"))


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "3"}, 3),
        ({"Retry-After": "3", "retry-after-ms": "250"}, 0.25),
        ({"Retry-After": formatdate(0, usegmt=True)}, 0),
        *[({"Retry-After": value}, None) for value in ("soon", "-1", "nan", "inf", "")],
        ({}, None),
    ],
)
def test_retry_after(headers, seconds):
    assert retry_after(headers) == seconds


def test_retry_after_as_a_date():
    assert retry_after({"Retry-After": formatdate(time.time() + 1000, usegmt=True)}) == pytest.approx(1000, abs=60)


async def test_a_servers_words_cannot_steer_a_terminal():
    with pytest.raises(WorkerError) as caught:
        await exchange(web.Response(status=400, text="a\x1b[2J\r\nb" + "c" * 10**6), task())
    assert "400: a [2J bc" in str(caught.value)
    assert len(str(caught.value)) < 500


@pytest.mark.parametrize(
    ("variable", "api_key", "sent"),
    [
        ("OPENAI_API_KEY", None, None),
        ("SCAFFOLDING_API_KEY", None, "Bearer env"),
        ("SCAFFOLDING_API_KEY", KEY, f"Bearer {KEY}"),
        ("SCAFFOLDING_API_KEY", "", None),
    ],
)
async def test_which_key_is_sent(variable, api_key, sent, monkeypatch):
    monkeypatch.setenv(variable, "env\n")
    async with stub(None) as server, OpenAIWorker(server.url, api_key=api_key, profile="openai"):
        assert server.requests[0].headers.get("Authorization") == sent


async def test_a_placeholder_key_does_not_garble_names():
    async with stub(None) as server, OpenAIWorker(server.url, api_key="m") as worker:
        assert worker.name.startswith("m at ")


@pytest.mark.parametrize(
    ("url", "holds_key"),
    [
        ("https://api.openai.com/v1", True),
        ("https://eu.api.openai.com/v1", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com:8443/v1", False),
        ("https://api.openai.com.invalid/v1", False),
        ("https://api.openai.com@other.invalid/v1", False),
    ],
)
def test_openais_key_is_for_openai_alone(url, holds_key, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert (EnvironmentKeys(url).choose().value == KEY) == holds_key


async def test_a_redirect_is_not_followed():
    async with stub(lambda _: "x") as other:
        moved = web.Response(status=307, headers={"Location": f"{other.url}/chat/completions"})
        with pytest.raises(ConfigError, match="redirect"):
            await exchange(moved, task(), api_key=KEY)
    assert not other.requests


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("http://{}/v1", {"api_key": KEY}),
        ("http://{}/v1", {"headers": {"api-key": KEY}}),
        (f"http://me:{KEY}@{{}}/v1", {}),
        (f"http://{{}}/v1?key={KEY}", {}),
    ],
    ids=["key", "header", "password", "query"],
)
async def test_a_secret_that_the_server_echoes_is_shown_nowhere(url, options, caplog):
    def echo(_):
        request = server.requests[-1]
        return "4" if len(server.bodies) == 1 else refusal(500, f"{KEY} {request.path_qs} {dict(request.headers)}")

    caplog.set_level(logging.DEBUG)
    async with stub(echo) as server:
        worker = OpenAIWorker(url.format(server.origin.removeprefix("http://")), **options)
        async with Scaffold(worker, retries=0) as scaffold:
            result = await scaffold.run(MajorityVote(n=2), "Q?")
    last = server.requests[-1]
    credential = last.query.get("key") or last.headers.get("api-key") or last.headers["Authorization"].split()[1]
    shown = [worker.name, result.model_dump_json(), caplog.text, *traceback.format_exception(result.errors[0])]
    assert "***" in caplog.text
    assert [text for text in shown if KEY in text or credential in text] == []


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("http://127.0.0.1:1", {"api_key": f"{KEY}\r\nX: y"}),
        ("http://127.0.0.1:1", {"api_key": KEY.encode()}),
        ("http://127.0.0.1:1", {"headers": {"X": f"{KEY}\nY: z"}}),
        ("http://127.0.0.1:1", {"headers": {f"X: {KEY}": "z"}}),
        ("http://127.0.0.1:1", {"headers": {"Content-Length": "0"}}),
        (f"http://me:{KEY}@127.0.0.1:1", {"api_key": KEY}),
        (f"http://me:{KEY}@127.0.0.1:port", {}),
        (f"http://me:1/{KEY}@127.0.0.1:1", {}),
        (f"ftp://me:{KEY}@127.0.0.1:1", {}),
    ],
)
def test_bad_credentials_are_refused_without_being_repeated(url, options):
    with pytest.raises(ConfigError) as caught:
        OpenAIWorker(url, **options)
    assert KEY not in "".join(traceback.format_exception(caught.value))
