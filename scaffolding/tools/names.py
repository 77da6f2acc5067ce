"""Tool names that every server accepts. MCP allows more, such as `files.list`, so those are renamed for the worker."""

import hashlib
import re
from collections.abc import Collection, Mapping

from scaffolding.types.prompt import ToolCall
from scaffolding.types.tasks import GenerateTask

LEGAL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # The names that OpenAI's API accepts.


def legal_names(names: Collection[str]) -> dict[str, str]:
    """A legal name for each of `names` that is not one. It differs from all the others, old and new."""
    renamed: dict[str, str] = {}
    taken = set(names)
    for name in sorted(name for name in taken if not LEGAL_NAME.fullmatch(name)):
        new = re.sub(r"[^A-Za-z0-9_-]", "_", name)
        while new in taken or not LEGAL_NAME.fullmatch(new):
            new = f"{new[:55]}_{hashlib.blake2b(ascii((name, new)).encode(), digest_size=4).hexdigest()}"
        renamed[name] = new
        taken.add(new)
    return renamed


def renamed_task(task: GenerateTask, names: Mapping[str, str]) -> GenerateTask:
    """The task with `names` applied to its tools, its earlier calls and its `tool_choice`."""
    prompt, sampling = task.prompt, task.sampling
    tools = tuple(tool.model_copy(update={"name": names.get(tool.name, tool.name)}) for tool in prompt.tools)
    messages = tuple(
        message.model_copy(update={"tool_calls": renamed_calls(message.tool_calls, names)})
        for message in prompt.messages or ()
    )
    if sampling.tool_choice in names:
        sampling = sampling.model_copy(update={"tool_choice": names[sampling.tool_choice]})
    prompt = prompt.model_copy(update={"tools": tools, "messages": messages})
    return task.model_copy(update={"prompt": prompt, "sampling": sampling})


def renamed_calls(calls: tuple[ToolCall, ...], names: Mapping[str, str]) -> tuple[ToolCall, ...]:
    return tuple(call.model_copy(update={"name": names.get(call.name, call.name)}) for call in calls)
