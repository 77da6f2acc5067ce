"""The Hermes format, which Qwen2.5 and Qwen3 use too. A template with no format that we read is prompted for it."""

from scaffolding.workers.common.tool_calls.call_format import CallFormat
from scaffolding.workers.common.tool_calls.json_calls import read_json_call

HERMES = CallFormat(
    layouts=('<tool_call>\n{"name": "$name", "arguments": $arguments}\n</tool_call>',),
    separator="\n",
    openers=("<tool_call>",),
    closers=("</tool_call>",),
    read=lambda body, _: [read_json_call(body.strip().removesuffix("</tool_call>").strip())],
)
