"""Small templates, and a scripted model behind a real request and tokenizer."""

import pytest
from tokenizers import AddedToken

from scaffolding import GenerateTask, Prompt, Sampling, ToolSpec
from scaffolding.answers.kinds import resolve_kind
from scaffolding.runtime.generation import Generation
from scaffolding.types.candidate import Candidate
from scaffolding.workers.common.text.tokenizer import Tokenizer
from scaffolding.workers.engine.structured.request import StructuredRequest

from tests.support.models import TEMPLATE, VOCAB, small_tokenizer

NUMBER = {"type": "integer", "minimum": 0, "maximum": 99}
ADD = ToolSpec("add", "Adds.", {"type": "object", "properties": {"a": NUMBER}, "required": ["a"]})
NOW = ToolSpec("now", "The time.")
END = 1
MARKERS = "<tool_call>", "</tool_call>", "<|python_tag|>", "<think>", "</think>"

_TOOLS = "{% if tools %}<s>system\n{% for t in tools %}{{ t | tojson }}{% endfor %}</s>{% endif %}"
_TURNS = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}CALL{% endfor %}</s>"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
_OBJECT = '{"name": "{{ c.function.name }}", "KEY": {{ c.function.arguments | tojson }}}'
TEMPLATES = {
    "plain": TEMPLATE,
    "hermes": _TOOLS + _TURNS.replace("CALL", f"<tool_call>\n{_OBJECT.replace('KEY', 'arguments')}\n</tool_call>"),
    "llama": _TOOLS + _TURNS.replace("CALL", _OBJECT.replace("KEY", "parameters")),
    "unknown": _TOOLS + _TURNS.replace("CALL", "[CALL]{{ c.function.name }}"),
}


def tokenizer_with(template, markers="text"):
    hf_tokenizer = small_tokenizer()
    hf_tokenizer.chat_template = TEMPLATES.get(template, template)
    if markers != "text":
        special = markers == "special"
        hf_tokenizer.add_tokens([AddedToken(each, special=special) for each in MARKERS], special_tokens=special)
    return hf_tokenizer


class Model:
    """A real request and tokenizer around a scripted model, which emits the tokens that it is given."""

    def __init__(self, template, markers="text"):
        self.hf_tokenizer = tokenizer_with(template, markers)
        self.tokenizer = Tokenizer(self.hf_tokenizer, VOCAB, 4000)

    def ids(self, text):
        return [
            *self.hf_tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False),
            self.hf_tokenizer.eos_token_id,
        ]

    def shown(self, prompt):
        return self.hf_tokenizer.decode(self.tokenizer.encode_prompt(prompt))

    def write(self, start, ids, **sampling):
        start = start if isinstance(start, Candidate) else Candidate(prompt=start)
        task = GenerateTask(
            prompt=start.prompt, sampling=Sampling(**sampling), prefix=start.text, prefix_ids=start.token_ids
        )
        prompt = self.tokenizer.encode_prompt(task.prompt)
        request, generation = (
            StructuredRequest(prompt, task, self.tokenizer, frozenset([self.hf_tokenizer.eos_token_id]), 20_000),
            Generation(start, task),
        )
        for token in ids:
            done = request.accept(token, None)
            generation.deltas.append(request.take_delta())
            if done:
                self.last_delta = generation.deltas[-1]
                return generation.candidate(resolve_kind("text"), request.finish_reason)
        raise AssertionError("the turn did not end")


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


ONE = '{"name": "add", "arguments": {"a":  1.10}}'
BARE = '{"name": "add", "parameters": {"a":  1.10}}'
CALL = "add", '{"a":  1.10}'
ASKED = Prompt("Add.", tools=[ADD, NOW])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def calls_of(candidate):
    return [(call.name, call.arguments) for call in candidate.tool_calls]
