"""An OpenAI-compatible server on loopback, in a thread of its own, so that a whole command can run against it."""

import itertools
import json
import re
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FILTERED = {"filtered": True}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        if self.path == "/v1/models":
            self.send(200, {"data": [{"id": "m", **self.server.card}]})
        else:
            self.send(404, {"error": {"message": "Not found"}})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.path.endswith("/completions"):
            self.send(404, {"error": {"message": "Not found"}})
            return
        self.server.bodies.append(body)
        prompt = body.get("prompt") or " ".join(message["content"] for message in body["messages"])
        read, context = len(prompt.split()), self.server.context
        limit = body.get("max_tokens") or body.get("max_completion_tokens")
        if context and read + (limit or 1) > context:
            self.send(400, {"error": {"message": "This model's maximum context length is exceeded."}})
            return
        reply, reason, count, matched = self.server.reply(body), "stop", 1, None
        if isinstance(reply, tuple):
            self.send(reply[0], {"error": reply[1]}, headers=dict(reply[2:]))
            return
        if reply == FILTERED:
            reply, reason, count = {"content": ""}, "content_filter", 0
        if isinstance(reply, str):
            for stop in body.get("stop") or ():
                head, found, _ = reply.partition(stop)
                matched = found or matched
                reply = head + found * bool(body.get("include_stop_str_in_output"))
            words, room = re.findall(r"\s*\S+\s*", reply), limit or (context and context - read)
            if room and len(words) > room:
                words, reason, matched = words[:room], "length", None
            reply, count = {"content": "".join(words)}, len(words)
        choice = {"index": 0, "finish_reason": reason, "delta" if body.get("stream") else "message": reply}
        if self.server.card.get("owned_by") == "vllm":
            choice["stop_reason"] = matched
        if "prompt" in body:
            choice["text"] = reply["content"]
        usage = {"prompt_tokens": read, "completion_tokens": count}
        self.send(200, {"model": self.server.replies_as, "choices": [choice], "usage": usage}, body)

    def send(self, status, document, request=None, headers=None):
        stream = request and request.get("stream")
        data = (f"data: {json.dumps(document)}\n\ndata: [DONE]\n\n" if stream else json.dumps(document)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if stream else "application/json")
        self.send_header("Content-Length", str(len(data)))
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *details):
        if not isinstance(sys.exception(), ConnectionError):  # A client hangs up when it cancels a request.
            super().handle_error(*details)


@contextmanager
def mock_server(*replies, context=None, **card):
    """Each reply is a text, a message, or a function of the request. A token is a word. `card` describes the model.

    A refusal is a tuple of the status, the error, and pairs of headers.
    """
    pending = itertools.cycle(replies)
    with Server(("127.0.0.1", 0), Handler) as server:
        server.reply = lambda body: reply(body) if callable(reply := next(pending)) else reply
        server.context, server.card, server.bodies = context, card, []
        server.replies_as = None
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
