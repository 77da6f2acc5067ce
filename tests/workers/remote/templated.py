"""Stand-ins for vLLM and SGLang that render real chat templates, and treat their output as those servers do.

They follow the source of vLLM 0.26 and SGLang 0.5.23. The model recites a script, one byte or tag a token.
"""

import json
from contextlib import asynccontextmanager
from functools import cache

from jinja2 import TemplateError

from scaffolding.reasoning.formats import THINK, format_in, opener_at_end

from tests.support.reciter import byte_tokenizer
from tests.workers.remote.stub import encoded, refusal, web

END = "</s>"


@cache
def _tokenizer(template, script):
    return byte_tokenizer(template, text=script, added=["<think>", "</think>"])


class Templated:
    """`script` is the model's turn, or a function of the request's body. `seen` holds the model's prompts."""

    def __init__(self, owner, template, script, *, parser=None, context=40960, defaults=None, adds_bos=False):
        self.owner, self.script, self.parser, self.context = owner, script, parser, context
        self.defaults, self.adds_bos = defaults or {}, adds_bos
        self.tokenizer = _tokenizer(template, "" if callable(script) else script)
        self.seen, self.bodies, self.refusals = [], [], 0

    def encode(self, text, special=False):
        return self.tokenizer.encode(("<s>" if special and self.adds_bos else "") + text, add_special_tokens=False)

    def prompt_of(self, body, *, chat_route=True):
        if "messages" not in body:
            prompt = body["prompt"]
            return prompt if isinstance(prompt, list) else self.encode(prompt, body.get("add_special_tokens", True))
        messages, variables = [_template_message(m) for m in body["messages"]], body.get("chat_template_kwargs") or {}
        if chat_route and (effort := body.get("reasoning_effort")):
            if effort not in ("none", "minimal", "low", "medium", "high", "xhigh", "max"):
                raise ValueError("reasoning_effort should be one of the known levels")
            variables = {"enable_thinking": effort != "none", **variables, "reasoning_effort": effort}
        continues, prefix = body.get("continue_final_message", False), ""
        if continues and self.owner == "sglang":  # It appends the message to the generation prompt.
            continues, prefix = False, messages.pop()["content"]
        options = {"add_generation_prompt": not continues, "continue_final_message": continues, **variables}
        text = self.tokenizer.apply_chat_template(messages, tools=body.get("tools"), tokenize=False, **options)
        return self.encode(text + prefix)

    async def post(self, request):
        body, route = await request.json(), request.path.removeprefix("/v1")
        if route == "/detokenize":
            skip = self.owner == "sglang" and body.get("skip_special_tokens", True)
            text = self.tokenizer.decode(body["tokens"], skip_special_tokens=skip)
            return web.json_response({"text" if self.owner == "sglang" else "prompt": text})
        try:
            ids = self.prompt_of(body, chat_route=route != "/tokenize" or self.owner == "sglang")
        except (TemplateError, ValueError, TypeError) as error:
            return refusal(400, str(error))
        if route == "/tokenize":
            return web.json_response({"tokens": ids, "count": len(ids), "max_model_len": self.context})
        if len(ids) + body.get("max_tokens", 1) > self.context:
            self.refusals += 1
            counts = f"your prompt contains at least {self.context - body.get('max_tokens', 0) + 1} input tokens"
            return refusal(400, f"This model's maximum context length is {self.context} tokens. However, {counts}.")
        if route.endswith("/render"):
            return web.json_response({"token_ids": ids, "sampling_params": self.defaults})
        return self.generate(body, ids)

    def generate(self, body, ids):
        seen = self.tokenizer.decode(ids)
        self.seen.append(seen)
        self.bodies.append(body)
        text, reason, stop, count = "", "length", None, 0
        keeps_stop = body.get("include_stop_str_in_output") or body.get("no_stop_trim")
        for token in self.encode(self.rest_of_turn(body, seen) + END)[: body["max_tokens"]]:
            count += 1
            if token == self.tokenizer.eos_token_id:
                reason = "stop"
                if not keeps_stop:
                    break
            text += self.tokenizer.decode([token], skip_special_tokens=body.get("skip_special_tokens", True))
            if stop := next((each for each in body.get("stop", ()) if text.endswith(each)), None):
                text, reason = text if keeps_stop else text.removesuffix(stop), "stop"
                break
        last = {"finish_reason": reason, "matched_stop" if self.owner == "sglang" else "stop_reason": stop}
        usage = {"prompt_tokens": len(ids), "completion_tokens": count}
        fields = self.parsed(text, seen) if "messages" in body else {"text": text}
        if not body.get("stream"):
            choice = {"message": fields} if "messages" in body else fields
            return web.json_response({"choices": [choice | last] * body.get("n", 1), "usage": usage})
        pieces = [{name: piece} for name, value in fields.items() for piece in self.pieces(value or "")]
        events = [{"choices": [{"delta": piece} if "messages" in body else piece]} for piece in pieces]
        events = events or [{"choices": [{}]}]
        events[-1]["choices"][0] |= last
        events.append({"choices": [], "usage": usage})
        return web.Response(body=b"".join(map(encoded, events)), content_type="text/event-stream")

    def pieces(self, text):
        return [self.tokenizer.decode([token]) for token in self.encode(text)]

    def rest_of_turn(self, body, seen):
        script = self.script(body) if callable(self.script) else self.script
        ending = (format_in(script) or THINK).ending
        if "response_format" in body and not self.parser:  # The grammar begins at the first token.
            return script.rpartition(ending)[2]
        written = next(length for length in range(len(script), -1, -1) if seen.endswith(script[:length]))
        return script[written:] if written or not seen.rstrip().endswith(ending) else script.rpartition(ending)[2]

    def parsed(self, text, seen):
        format = self.parser
        if not format or not (opener_at_end(seen) or text.startswith(format.opener)):
            return {"content": text}
        thought, _, content = text.removeprefix(format.opener).partition(format.ending)
        field = "reasoning_content" if self.owner == "sglang" else "reasoning"
        return {field: thought.strip() or None, "content": content.lstrip() or None}


def _template_message(message):
    fields = dict(message)
    if isinstance(parts := message["content"], list):
        fields["content"] = "".join(part.get("text", "<image>") for part in parts)
    if calls := message.get("tool_calls"):
        arguments = [json.loads(call["function"]["arguments"]) for call in calls]
        fields["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": each}}
            for call, each in zip(calls, arguments, strict=True)
        ]
    return fields


@asynccontextmanager
async def templated(owner, template, script, *, hidden=(), **options):
    """The routes whose paths end with one of `hidden` are missing, as behind a gateway or in an older release."""
    server = Templated(owner, template, script, **options)

    async def models(_):
        context = {"max_model_len": server.context} if owner in ("vllm", "sglang") else {}
        return web.json_response({"data": [{"id": "m", "owned_by": owner, **context}]})

    app = web.Application()
    app.router.add_get("/v1/models", models)
    routes = ["/v1/chat/completions", "/v1/completions", "/tokenize", "/detokenize"]
    for route in routes + ["/v1/chat/completions/render"] * (owner == "vllm"):
        if not route.endswith(tuple(hidden)):
            app.router.add_post(route, server.post)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    try:
        yield server
    finally:
        await runner.cleanup()
