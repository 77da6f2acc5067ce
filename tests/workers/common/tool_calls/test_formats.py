"""Reading each format's calls from a turn's bytes."""

import json
import random

import pytest

from scaffolding.reasoning.formats import HARMONY, THINK
from scaffolding.workers.common.tool_calls.formats.gemma import GEMMA
from scaffolding.workers.common.tool_calls.formats.glm import GLM
from scaffolding.workers.common.tool_calls.formats.harmony import HARMONY_CALLS
from scaffolding.workers.common.tool_calls.formats.hermes import HERMES
from scaffolding.workers.common.tool_calls.formats.llama import LLAMA
from scaffolding.workers.common.tool_calls.formats.mistral import MISTRAL
from scaffolding.workers.common.tool_calls.formats.qwen_coder import QWEN_CODER
from scaffolding.workers.common.tool_calls.parser import SPECIAL, ToolCallParser
from scaffolding.workers.common.tool_calls.values import typed_call

SCHEMAS = {"f": {"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}}}
ARGS = {"s": "007", "n": 7}
JSON = json.dumps(ARGS)
F, G = ("f", ARGS), ("g", {})

XML = "<function=f>\n<parameter=s>\n007\n</parameter>\n<parameter=n>\n7\n</parameter>\n</function>"
XML_CALL = f"<tool_call>\n{XML}\n</tool_call>"
XML_QUOTE = "</tool_call> <tool_call></parameter>, <parameter=n>"
GLM_CALL = "<tool_call>f<arg_key>s</arg_key><arg_value>007</arg_value>\n<arg_key>n</arg_key>\n<arg_value>7</arg_value>"
GEMMA_CALL = '<|tool_call>call:f{n:7,s:<|"|>007<|"|>}<tool_call|>'
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|>"
PREAMBLE = f"{THOUGHT}<|start|>assistant<|channel|>commentary<|message|>One moment.<|end|>"
FINAL = f"{THOUGHT}<|start|>assistant<|channel|>final<|message|>Set to=functions.f"
TO_F = f"to=functions.f <|constrain|>json<|message|>{JSON}<|call|>"
TURNS = [
    (HERMES, '<tool_call>{"name": "g"}</tool_call> so</think>No.', "so</think>No.", []),
    (LLAMA, f'<think>{{"a"}}</think>\n{{"name": "f", "parameters": {JSON}}}', '<think>{"a"}</think>\n', [F]),
    (QWEN_CODER, f"Sure.\n\n{XML_CALL}\n<tool_call>\n<function=g>\n</function>\n</tool_call>", "Sure.\n\n", [F, G]),
    (QWEN_CODER, f"Sure.\n{XML}\n</tool_call>", "Sure.\n", [F]),
    (QWEN_CODER, "Write <function=name> tags", "Write <function=name> tags", []),
    (QWEN_CODER, XML_CALL.replace("</parameter>\n", "") + "Done", "Done", [F]),
    (QWEN_CODER, XML_CALL.replace("007", "\n  a\n\n\tb \n"), "", [("f", {"s": "\n  a\n\n\tb \n", "n": 7})]),
    (QWEN_CODER, XML_CALL.replace("007", XML_QUOTE), "", [("f", {"s": XML_QUOTE, "n": 7})]),
    (QWEN_CODER, f'<tool_call>{{"name": "f", "arguments": {JSON}}}</tool_call>', "", [F]),
    (QWEN_CODER, "<tool_call><function=f>s=1</function></tool_call>", "", [("f", "s=1")]),
    (QWEN_CODER, f"<think>{XML_CALL}</think>{XML_CALL}", f"<think>{XML_CALL}</think>", [F]),
    (QWEN_CODER, f"Models write <think> first. {XML_CALL}", "Models write <think> first. ", [F]),
    (GLM, f"Sure.{GLM_CALL}</tool_call><tool_call>g\n</tool_call><|observation|>", "Sure.", [F, G]),
    (GLM, GLM_CALL.replace("007", " </tool_call>\n"), "", [("f", {"s": " </tool_call>\n", "n": 7})]),
    (GLM, "<tool_call>f(s=1)</tool_call>", "", [("f", "(s=1)")]),
    (HARMONY_CALLS, f"{THOUGHT}<|start|>assistant<|channel|>commentary {TO_F}", THOUGHT, [F]),
    (HARMONY_CALLS, f"{THOUGHT}<|start|>assistant<|channel|>analysis {TO_F}", THOUGHT, [F]),
    (HARMONY_CALLS, f"{THOUGHT}<|start|>assistant to=functions.f<|channel|>commentary<|message|>{JSON}", THOUGHT, [F]),
    (HARMONY_CALLS, f"{PREAMBLE}<|start|>assistant<|channel|>commentary {TO_F}", PREAMBLE, [F]),
    (HARMONY_CALLS, f"<|channel|>commentary {TO_F}", "", [F]),
    (HARMONY_CALLS, " to=functions.g<|channel|>commentary json<|message|><|call|>", "", [G]),
    (HARMONY_CALLS, "<|channel|>analysis to=python code<|message|>1 + 1<|call|>", "", [("python", "1 + 1")]),
    (HARMONY_CALLS, FINAL, FINAL, []),
    (
        GEMMA,
        f"<|channel>thought\nHm<channel|>{GEMMA_CALL}<|tool_call>call:g{{}}",
        "<|channel>thought\nHm<channel|>",
        [F, G],
    ),
    (
        GEMMA,
        '<|tool_call>call:a:c{x y:{k:[<|"|>{q:"\\\n,True<|"|>,None,true],<|"|>z<|"|>:-1.5}, w: "v, u: 1"}<tool_call|>',
        "",
        [("a:c", {"x y": {"k": ['{q:"\\\n,True', None, True], "z": -1.5}, "w": "v, u: 1"})],
    ),
    (GEMMA, "<|tool_call>call:f{s:oops}<tool_call|><|tool_response>", "", [("f", "{s:oops}")]),
    (MISTRAL, f"[THINK]Hm[/THINK]So.[TOOL_CALLS]f[ARGS]{JSON}[TOOL_CALLS]g[ARGS]{{}}", "[THINK]Hm[/THINK]So.", [F, G]),
    (MISTRAL, f"[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{JSON}", "", [F]),
    (MISTRAL, f'[TOOL_CALLS] [{{"name": "f", "arguments": {JSON}}}, {{"name": "g"}}]\n\nDone', "Done", [F, G]),
    (MISTRAL, '[TOOL_CALLS]f[ARGS]{"s": "\\"}\\\\"}[1]', "[1]", [("f", {"s": '"}\\'})]),
]


def parsed(call_format, chunks, **options):
    parser = ToolCallParser(call_format, SCHEMAS, **options)
    return b"".join(map(parser.push, chunks)) + parser.flush(), parser.calls()


def decoded(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


@pytest.mark.parametrize(("call_format", "turn", "text", "calls"), TURNS)
def test_a_turn_is_split_into_text_and_calls(call_format, turn, text, calls):
    data = turn.encode()
    for chunks in [data], [bytes([byte]) for byte in data]:
        written, read = parsed(call_format, chunks)
        assert (written.decode(), [(call.name, decoded(call.arguments)) for call in read]) == (text, calls)


def test_mistrals_ids_are_read():
    listed = '[TOOL_CALLS][{"name": "g", "arguments": {}, "id": "abcdefghi"}]'
    for turn in listed, "[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{}":
        assert [call.id for call in parsed(MISTRAL, [turn.encode()])[1]] == ["abcdefghi"]


@pytest.mark.parametrize("call_format", dict.fromkeys(row[0] for row in TURNS))
def test_any_bytes_parse_the_same_however_they_are_chunked(call_format):
    rng = random.Random(0)
    turns = [turn for each, turn, *_ in TURNS if each is call_format]
    texts = [*call_format.markers, *THINK.tags, *HARMONY.tags, *turns, *'{}]"\\<\n ;,é', '"name"', "[" * 5000]
    parts = [text.encode() for text in texts] + [SPECIAL + marker.encode() for marker in call_format.markers]
    found = 0
    for _ in range(300):
        data = b"".join(part[: rng.choice([None, None, 9, 30])] for part in rng.choices(parts, k=rng.randrange(8)))
        cuts = sorted(rng.choices(range(len(data) + 1), k=20))
        options = {"opener": rng.choice(["", "", "<think>"]), "leading": rng.random() < 0.2}
        whole = parsed(call_format, [data], **options)
        chunks = [data[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert parsed(call_format, chunks, **options) == whole, data
        found += bool(whole[1])
    assert found > 20


@pytest.mark.parametrize(
    ("call_format", "call", "filler"),
    [
        (HERMES, '<tool_call>{"name": "f", "arguments": {"s": "007"}}</tool_call>', "</tool_call>"),
        (QWEN_CODER, XML_CALL, "</tool_call>"),
        (QWEN_CODER, XML_CALL, "</parameter>. "),
        (GLM, f"{GLM_CALL}</tool_call>", "</tool_call>"),
        (GEMMA, GEMMA_CALL, "<tool_call|>"),
        (MISTRAL, f"[TOOL_CALLS]f[ARGS]{JSON}", "[TOOL_CALLS]}"),
    ],
)
def test_a_long_value_is_read_once(call_format, call, filler):
    """Scanning the value again at each marker would take hours."""
    value = filler * 50_000
    text, calls = parsed(call_format, [(call.replace("007", value) + call + "Done").encode()])
    assert (text, [json.loads(each.arguments)["s"] for each in calls]) == (b"Done", [value, "007"])


def optional(schema):
    return {"anyOf": [schema, {"type": "null"}]}


STRING = {"type": "string"}
VALUES = [
    *((STRING, text, text) for text in ("007", "7", "true", "null", '"a"', "{}", " a\n", "")),
    ({"$ref": "#/$defs/id"}, "7", "7"),
    ({"allOf": [{"$ref": "#/$defs/id"}]}, "7", "7"),
    ({"$ref": "#/properties/x"}, "7", 7),
    ({"enum": ["1", "None", 2, None]}, "None", "None"),
    ({"enum": ["1", "None", 2, None]}, "2", 2),
    (optional(STRING), "None", None),
    (optional(STRING), "7", "7"),
    ({"type": ["string", "integer"]}, "7", 7),
    ({"type": ["string", "integer"]}, "007", "007"),
    ({"type": "integer"}, " 007\n", 7),
    ({"type": "integer"}, "seven", "seven"),
    ({"type": "integer"}, "9007199254740995", 9007199254740995),
    ({"type": "number"}, "1.5", 1.5),
    ({"type": "number"}, "NaN", "NaN"),
    ({"type": "boolean"}, "False", False),
    ({"type": "object"}, '{"a": [null, "True"]}', {"a": [None, "True"]}),
    *(({"type": "array"}, repr(value), value) for value in (["it's", '"', "'\"", "\0\n\\é\U000e0001"], [{"a": None}])),
    ({"type": "array"}, "[" * 100_000, "[" * 100_000),
    ({}, "7", 7),
    ({}, "007", "007"),
    ({}, '"a"', '"a"'),
]


@pytest.mark.parametrize(("schema", "text", "value"), VALUES, ids=lambda each: repr(each)[:30])
def test_bare_text_gets_its_type_from_the_schema(schema, text, value):
    call = typed_call("f", {"x": text}, {"properties": {"x": schema}, "$defs": {"id": STRING}})
    assert call.arguments == json.dumps({"x": value}, ensure_ascii=False)
