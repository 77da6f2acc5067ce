"""Parses requests with vLLM's and SGLang's own classes. Run it with their Python files on PYTHONPATH.

It reads a line of JSON for each request, `[server, route, body]`, and answers with a line that lists the faults.
"""

import copy
import dataclasses
import json
import os
import sys
from collections.abc import Iterator, Mapping

from pydantic import BaseModel

answers = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)  # vLLM logs to standard output.

from sglang.srt.entrypoints.openai import protocol as sglang  # noqa: E402
from sglang.srt.sampling.sampling_params import SamplingParams as SGLangSamplingParams  # noqa: E402
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest  # noqa: E402
from vllm.entrypoints.openai.completion.protocol import CompletionRequest  # noqa: E402
from vllm.entrypoints.serve.tokenize import protocol as vllm_tokenize  # noqa: E402
from vllm.renderers.chat_utils.types import CustomChatCompletionMessageParam  # noqa: E402

CLASSES = {
    ("vllm", "/v1/chat/completions"): ChatCompletionRequest,
    ("vllm", "/v1/chat/completions/render"): ChatCompletionRequest,
    ("vllm", "/v1/completions"): CompletionRequest,
    ("vllm", "/tokenize"): vllm_tokenize.TokenizeChatRequest,
    ("vllm", "/detokenize"): vllm_tokenize.DetokenizeRequest,
    ("sglang", "/v1/chat/completions"): sglang.ChatCompletionRequest,
    ("sglang", "/v1/completions"): sglang.CompletionRequest,
    ("sglang", "/tokenize"): sglang.TokenizeRequest,
    ("sglang", "/detokenize"): sglang.DetokenizeRequest,
}
# vLLM's messages stay dicts, which keep any key. It renames `reasoning_content` to `reasoning`.
VLLM_MESSAGE_KEYS = {*CustomChatCompletionMessageParam.__annotations__, "reasoning_content"}
VOCABULARY = 1000


def parse(server, route, body):
    """Do what the server does with a body before it needs the model. The classes edit the dict that they get."""
    kind = CLASSES[server, route]
    if kind is vllm_tokenize.TokenizeChatRequest and "prompt" in body:
        kind = vllm_tokenize.TokenizeCompletionRequest
    request = kind.model_validate(copy.deepcopy(body))
    if kind in (ChatCompletionRequest, CompletionRequest):
        request.to_sampling_params(body.get("max_tokens", 1), {})
    elif kind is sglang.TokenizeRequest and request.messages:
        return request, request.to_chat_completion_request()
    elif kind is sglang.ChatCompletionRequest:
        SGLangSamplingParams(**request.to_sampling_params(request.stop, {})).verify(VOCABULARY)
    return request


def declared(value):
    """What was parsed, without the extra fields that a class tolerates and never reads."""
    if isinstance(value, BaseModel):
        # vLLM draws a new `request_id` for each request.
        return {name: declared(getattr(value, name)) for name in type(value).model_fields if name != "request_id"}
    if dataclasses.is_dataclass(value):
        return {field.name: declared(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: declared(each) for key, each in value.items()}
    return list(map(declared, value)) if isinstance(value, list | tuple | Iterator) else value


def fields_of(value, path=""):
    """Yield each key at any depth, with its path and the dict that holds it."""
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in list(children):
        if isinstance(value, dict):
            yield f"{path}{key}", value, key
        yield from fields_of(child, f"{path}{key}.")


def faults(server, route, body):
    """A field is ignored if nonsense in its place is accepted and changes nothing."""
    try:
        parsed = declared(parse(server, route, body))
    except Exception as error:
        return [f"refused: {error!r}"]
    found = []
    for path, holder, key in fields_of(body):
        sent, holder[key] = holder[key], [{"nonsense": 1}]
        try:
            if declared(parse(server, route, body)) == parsed:
                found.append(f"ignored: {path}")
        except Exception:
            pass  # It read the field.
        holder[key] = sent
    if server == "vllm":
        messages = enumerate(body.get("messages", ()))
        found += [f"ignored: messages.{at}.{key}" for at, each in messages for key in each.keys() - VLLM_MESSAGE_KEYS]
    return found


known = {}  # Every worker starts with the same probes.
for line in sys.stdin:
    if line not in known:
        known[line] = json.dumps(faults(*json.loads(line)))
    print(known[line], file=answers)
