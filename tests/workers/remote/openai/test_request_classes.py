"""The bodies that `OpenAIWorker` sends, parsed by vLLM's and SGLang's own request classes.

Both servers accept a field that they do not know, so a misspelt option would be dropped without an error.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import BaseModel
from transformers.utils.chat_template_utils import render_jinja_template

from scaffolding import Message, Prompt, ToolCall, ToolSpec
from scaffolding.workers import OpenAIWorker
from scaffolding.workers.remote.openai.profiles import PROFILES

from tests.support import missing
from tests.support.images import solid
from tests.support.servers import INSTALLED
from tests.workers.remote.stub import encoded, pieces_of, refusal, task, used, web

pytestmark = pytest.mark.slow
SERVERS = ["vllm", "sglang"]
# vLLM's /detokenize keeps special tokens unasked, and only its older releases read an earlier thought under this name.
SPARE_FOR_VLLM = re.compile(r"/detokenize ignored: skip_special_tokens|\S+ ignored: messages\.\d+\.reasoning_content")


class Colour(BaseModel):
    name: str
    shades: list[int] | None = None


TOOLS = [ToolSpec("idle"), ToolSpec("pick", "Picks a colour.", Colour)]
OFFER = Prompt("Q?", tools=TOOLS)
EARLIER_TURNS = [
    Message(role="system", content="Be brief."),
    Message(role="user", content="Q?"),
    Message(
        role="assistant", content="<think>Hmm.</think>", tool_calls=[ToolCall(id="1", name="idle", arguments="{}")]
    ),
    Message(role="tool", content="Done.", tool_call_id="1"),
    Message(role="assistant", content="<think>So.</think>A."),
    Message(role="user", content="Why?"),
]
OPTIONS = {
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 20,
    "min_p": 0.1,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.5,
    "ignore_eos": True,
    "max_tokens": 50,
    "stop": ["a", "b"],
    "stop_in_thought": ["a"],
    "logprobs": True,
    "top_logprobs": 3,
}
ANY_PROMPT = {
    "defaults": {},
    "every option": OPTIONS,
    "neutral options": {"temperature": 0, "top_p": 1, "top_k": 0, "min_p": 0, "logprobs": True},
    "a controller's stop string": {"stop": "\n\n", "stop_in_thought": "\n\n"},
    "many stop strings": {"stop": list("abcdefgh"), "stop_in_thought": list("abcdefgh")},
    "adapter": {"adapter": "tuned"},
}
GRAMMARS = {"schema": {"json_schema": Colour}, "regex": {"regex": "[ab]+"}}
CONTROLS = {
    "thinking on": {"thinking": True},
    "thinking off": {"thinking": False},
    **{f"{effort} effort": {"reasoning_effort": effort} for effort in ("low", "medium", "high")},
    "template variables": {"chat_template_kwargs": {"tone": "dry"}},
}
TOOL_OPTIONS = {
    **{choice: {"tool_choice": choice} for choice in ("auto", "none", "required", "pick")},
    "one call": {"parallel_tool_calls": False},
}
# A prompt, a prefix, and the sets of options that can go with them.
CASES = {
    "chat": ("Q?", "", ANY_PROMPT | GRAMMARS | CONTROLS),
    "continuation": ("Q?", "<think>\nHmm. Wait", ANY_PROMPT | CONTROLS),
    "raw text": (Prompt(text="Q?"), "So", ANY_PROMPT),
    "token ids": (Prompt(token_ids=[1, 2, 3]), "", ANY_PROMPT | GRAMMARS),
    "tools": (OFFER, "", TOOL_OPTIONS | CONTROLS),
    "earlier turns": (Prompt(EARLIER_TURNS, tools=TOOLS), "", {"defaults": {}}),
    "earlier turns, continued": (Prompt(EARLIER_TURNS), "So", {"defaults": {}}),
    "image": (Prompt([Message(role="user", content=["What is it?", solid("red")])]), "", {"defaults": {}}),
}
TEMPLATE = (
    "{{ reasoning_effort }}{{ tone }}{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


@pytest.fixture(scope="module")
def faults():
    """The function of that name in request_classes.py. It runs in a process of its own, since vLLM patches torch."""
    packages = INSTALLED / "request-classes"
    if not packages.is_dir():
        missing("vLLM's and SGLang's request classes are not installed: run `make servers`")
    command = [sys.executable, "-P", Path(__file__).with_name("request_classes.py")]
    env = os.environ | {"PYTHONPATH": str(packages), "HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env) as process:

        def ask(server, route, body):
            print(json.dumps([server, route, body]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


def reply_to(route, body):
    """The least that lets the worker go on. A token is one byte."""
    if route == "/detokenize":
        return web.json_response(dict.fromkeys(["prompt", "text"], bytes(body["tokens"]).decode()))
    if route.endswith(("/tokenize", "/render")):
        variables = {"add_generation_prompt": body.get("add_generation_prompt", True)}
        variables |= {"reasoning_effort": body.get("reasoning_effort", "")} | body.get("chat_template_kwargs", {})
        text = (
            body.get("prompt") or render_jinja_template([body["messages"]], chat_template=TEMPLATE, **variables)[0][0]
        )
        tokens = list(text.encode())
        return web.json_response({"tokens": tokens, "token_ids": tokens, "sampling_params": {}})
    logprobs = {"content": [{"token": "A", "logprob": -1.0, "top_logprobs": []}]}
    turn = {"delta" if body.get("stream") else "message": {"content": "A"}} if "messages" in body else {"text": "A"}
    reply = used(7, 1) | {"choices": [turn | {"logprobs": logprobs, "finish_reason": "length"}]}
    if body.get("stream"):
        return web.Response(body=encoded(reply), content_type="text/event-stream")
    return web.json_response(reply)


async def requests_for(server, tasks, hidden):
    from aiohttp.test_utils import RawTestServer

    cards = [{"id": "m", "owned_by": server, "max_model_len": 4096}, {"id": "tuned", "owned_by": server, "parent": "m"}]
    sent = []

    async def answer(request):
        if request.method == "GET":
            return web.json_response({"data": cards})
        sent.append((request.path, await request.json()))
        return refusal(403) if request.path == hidden else reply_to(*sent[-1])

    async with RawTestServer(answer) as mock, OpenAIWorker(str(mock.make_url("/v1")), model="m") as worker:
        assert worker.name.endswith(f"({server})")
        for each in tasks:
            await pieces_of(worker, each)
    return sent


@pytest.mark.parametrize(("server", "hidden"), [("vllm", ""), ("vllm", "/v1/chat/completions/render"), ("sglang", "")])
@pytest.mark.parametrize("case", CASES)
async def test_every_field_is_accepted_and_read(faults, server, hidden, case):
    prompt, prefix, option_sets = CASES[case]
    tasks = [task(prompt, prefix=prefix, stream=on, **each) for each in option_sets.values() for on in (False, True)]
    sent = await requests_for(server, tasks, hidden)
    assert sum(route.endswith("completions") for route, _ in sent) >= len(tasks)
    found = {f"{route} {fault}" for route, body in sent for fault in faults(server, route, body)}
    assert [fault for fault in found if not (server == "vllm" and SPARE_FOR_VLLM.fullmatch(fault))] == []


@pytest.mark.parametrize("server", SERVERS)
def test_the_cases_use_every_option_of_the_profile(server):
    tried = {name for *_, option_sets in CASES.values() for options in option_sets.values() for name in options}
    assert PROFILES[server].sampling <= tried


@pytest.mark.parametrize("server", SERVERS)
@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ({"repeat_penalty": 1.1}, "ignored: repeat_penalty"),
        ({"stream": True, "stream_options": {"include_usages": True}}, "ignored: stream_options.include_usages"),
        ({"messages": [{"role": "assistant", "content": "A", "thought": "Hmm."}]}, "ignored: messages.0.thought"),
        ({"top_p": 2}, "refused"),
        ({"reasoning_effort": "some"}, "refused"),
    ],
)
def test_a_wrong_field_is_found(faults, server, fields, fault):
    body = {"model": "m", "messages": [{"role": "user", "content": "Q?"}]} | fields
    (found,) = faults(server, "/v1/chat/completions", body)
    assert found.startswith(fault)
