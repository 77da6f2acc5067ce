"""Tool calls with the real chat templates of current models."""

import json
import re

import pytest

from scaffolding import Message, Prompt, ToolCall, ToolSpec
from scaffolding.types.prompt import tool_json
from scaffolding.workers.common.text.tokenizer import Tokenizer

from tests.support.reciter import byte_tokenizer
from tests.support.templates import real_template, real_template_names
from tests.workers.common.tool_calls.helpers import Model

ARGUMENTS = {
    "code": "007",
    "count": 7,
    "flag": True,
    "nested": {"list": ["é", False, None, 1.5], "word": "it's"},
    "nothing": None,
    "text": '  def f():\n\treturn "a" < {b}\n',
}
TYPES = "string", "integer", "boolean", "object", "null", "string"
PROPERTIES = {key: {"type": name, "description": "One."} for key, name in zip(ARGUMENTS, TYPES, strict=True)}
SAVE = ToolSpec("save_it", "Saves things.", {"type": "object", "properties": PROPERTIES})
NOW = ToolSpec("now", "Tells the time.")
QUESTION = Message(role="user", content="Go.")
ASKED = Prompt([QUESTION], tools=[SAVE, NOW])
TAGS = "<tool_call>", "</tool_call>", "<arg_value>", "</arg_value>", "<tool_response>", "<think>", "</think>"
# The families whose own format we read. These few of them show the model no tools.
NATIVE = "qwen2_5", "qwen3", "llama3_", "nemotron", "glm", "gptoss", "gemma4", "diffusion_gemma", "mistral_", "laguna"
NATIVE += "lfm3", "minicpmv"
WITHOUT_TOOLS = "qwen2_5_vl", "llama3_1_v2", "mistral_v2", "mistral_v3"
# Vision-language templates that take content only as a list of parts.
TEXT_MODELS = [name for name in real_template_names() if not name.startswith(("idefics", "smolvlm", "llava"))]
ONE_OF_EACH = "qwen3", "qwen3_5_think", "glm4_7", "gptoss", "gemma4", "mistral_nemo", "mistral_medium_3_5", "smollm3"


class RealModel(Model):
    def __init__(self, name, added=TAGS):
        self.hf_tokenizer = byte_tokenizer(real_template(name), added=added)
        self.tokenizer = Tokenizer(self.hf_tokenizer, 512, 20_000)

    def rendered(self, *messages, generation=True):
        chat = [{"role": "user", "content": QUESTION.content}, *messages]
        options = {"tools": [tool_json(SAVE), tool_json(NOW)], "add_generation_prompt": generation}
        return self.hf_tokenizer.apply_chat_template(chat, tokenize=False, **options)

    def turn(self):
        """A call as the template writes it, from its opener to the end of the turn."""
        text = self.rendered(CALLING, generation=False).rpartition("Go.")[2]
        return text[re.search(r'<\|?tool_call>|\[TOOL_CALLS\]| to=functions|\{"name"', text).start() :]


CALLING = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "abcdefghi", "type": "function", "function": {"name": "save_it", "arguments": ARGUMENTS}}],
}
RESULT = {"role": "tool", "content": "Saved.", "tool_call_id": "abcdefghi", "name": "save_it"}


def conversation(*calls, content="", results=None, tools=ASKED.tools):
    results = results or [(call.id, f"Result {at}.") for at, call in enumerate(calls)]
    answers = [Message(role="tool", content=text, tool_call_id=call_id) for call_id, text in results]
    return Prompt([QUESTION, Message(role="assistant", content=content, tool_calls=calls), *answers], tools=tools)


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_a_call_as_the_template_writes_it_is_read_back(name):
    model = RealModel(name)
    is_native = name.startswith(NATIVE) and name not in WITHOUT_TOOLS
    assert (model.tokenizer.chat.tools.native_format is not None) == is_native
    call = ToolCall(id="abcdefghi", name="save_it", arguments=json.dumps(ARGUMENTS, ensure_ascii=False))
    shown = model.shown(conversation(call, results=[(call.id, "Saved.")]))
    if is_native:
        assert shown == model.rendered(CALLING, RESULT)
        written = model.turn()
    else:
        written = f'<tool_call>\n{{"name": "save_it", "arguments": {call.arguments}}}\n</tool_call>'
        assert "You can call these tools" in shown and written in shown and "<tool_response>\nSaved." in shown
    written = "</think>" + written if model.shown(ASKED).rstrip().endswith("<think>") else written
    turn = model.write(ASKED, model.ids(written))
    assert [(each.name, json.loads(each.arguments)) for each in turn.tool_calls] == [("save_it", ARGUMENTS)]
    assert turn.finish_reason == "tool" and turn.final_text.strip() in ("", "</assistant>")
    assert "Saved." in model.shown(turn.reply("Saved.", role="tool", tool_call_id=turn.tool_calls[0].id))


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_clients_history_is_shown_whole(name):
    """It has several calls in a turn, OpenAI's ids or none, malformed arguments, and results in another order."""
    model = RealModel(name)
    save, now = ToolCall(id="call_1", name="save_it", arguments='{"code": oops'), ToolCall(name="now", arguments="")
    shown = model.shown(conversation(save, now, results=[("", "Noon."), ("call_1", "Refused.")]))
    after = shown[shown.rindex("Go.") :]
    assert all(after.count(text) == 1 for text in ("oops", "Noon.", "Refused."))
    if name == "gptoss":
        assert 'functions.now to=assistant<|channel|>commentary<|message|>"Noon."' in after
        assert 'functions.save_it to=assistant<|channel|>commentary<|message|>"Refused."' in after
    if name == "gemma4":
        assert 'response:now{value:<|"|>Noon.' in after and 'response:save_it{value:<|"|>Refused.' in after


@pytest.mark.parametrize(
    ("name", "content", "kept"),
    [
        ("qwen3_5_think", "<think>Plan.</think>Wait.", "<think>\nPlan.\n</think>\n\nWait.\n\n<tool_call>"),
        ("gemma4", "<|channel>thought\nPlan.<channel|>", "<|channel>thought\nPlan.\n<channel|><|tool_call>"),
        ("gemma4", "Wait.", "<|channel>thought\nWait.\n<channel|><|tool_call>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Plan.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>",
            "<|channel|>analysis<|message|>Plan.\n\nWait.<|end|><|start|>assistant to=functions.now",
        ),
    ],
)
def test_a_template_keeps_the_thought_of_a_calling_turn(name, content, kept):
    assert kept in RealModel(name).shown(conversation(ToolCall(id="1", name="now", arguments="{}"), content=content))


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_nothing_from_a_tool_becomes_a_marker_token(name):
    model = RealModel(name)
    added = model.hf_tokenizer.added_tokens_decoder

    def marker_tokens(text):
        schema = {"type": "object", "properties": {"a": {"type": "string", "description": text, "enum": [text]}}}
        call = ToolCall(id="1", name="now", arguments=json.dumps({"a": text, text: [text]}).replace("<", "\\u003c"))
        prompt = conversation(call, results=[("1", text)], tools=[ToolSpec("now", text, schema)])
        return [added[token].content for token in model.tokenizer.encode_prompt(prompt) if token in added]

    assert marker_tokens("z" + "".join(token.content for token in added.values())) == marker_tokens("z")


def test_an_id_that_mistral_wrote_is_kept_unless_it_is_taken():
    model = RealModel("mistral_nemo")
    ids = model.ids('[TOOL_CALLS][{"name": "now", "arguments": {}, "id": "abcdefghi"}]')
    first = model.write(ASKED, ids)
    second = model.write(first.reply("Noon.", role="tool", tool_call_id="abcdefghi"), ids)
    (one,), (other,) = first.tool_calls, second.tool_calls
    assert one.id == "abcdefghi" != other.id
    assert model.shown(second.reply("Later.", role="tool", tool_call_id=other.id)).count(other.id) == 2


def test_a_marker_that_asks_for_results_ends_the_turn():
    model, call = RealModel("gemma4"), "<|tool_call>call:now{}<tool_call|><|tool_response>"
    turn = model.write(ASKED, model.ids(call + "response:now{value:1}"))
    assert (turn.text, turn.finish_reason, turn.tokens) == ("", "tool", len(model.ids(call)) - 1)
    assert model.shown(turn.reply("Noon.", role="tool")).endswith(
        call + 'response:now{value:<|"|>Noon.<|"|>}<tool_response|>'
    )
