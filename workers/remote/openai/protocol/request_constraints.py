"""The request fields that constrain the output: tools, `tool_choice`, `json_schema` and `regex`.

Servers tend to ignore a constraint that they do not support, so this module refuses those before a request is sent.
"""

from typing import Any

from scaffolding.errors import ConfigError
from scaffolding.types.prompt import ToolSpec, tool_json
from scaffolding.types.sampling import Sampling, forces_call, options_in_use
from scaffolding.types.tasks import GenerateTask
from scaffolding.workers.common.trtllm import TURN_PENALTIES
from scaffolding.workers.remote.openai.profiles import Profile


def grammar_of(sampling: Sampling) -> str | None:
    """The name of the structured-output option that is set, if any."""
    return "json_schema" if sampling.json_schema else "regex" if sampling.regex else None


def check_constraints(
    profile: Profile, worker: str, sampling: Sampling, continues: bool, tools: tuple[ToolSpec, ...]
) -> None:
    """Raise `ConfigError` for a combination that the server would not enforce. `worker` is a name for the message."""
    if continues and profile.penalizes_prompt and (penalties := options_in_use(sampling) & TURN_PENALTIES):
        raise ConfigError(
            f"{worker} cannot continue a partial answer under {min(penalties)}, since it cannot tell the answer so far "
            "from the prompt: drop it, or use whole samples."
        )
    grammar, forced = grammar_of(sampling), forces_call(sampling)
    if profile.native or not (grammar or forced or tools):
        return
    if grammar and grammar not in profile.grammars:
        problem = f"cannot honour the sampling option {grammar}: drop it"
    elif forced and profile.forces_calls is None:
        problem = 'does not enforce tool_choice: use "auto" or "none"'
    elif continues and grammar:
        problem = f"cannot continue a partial answer under {grammar}, since it would start again: use whole samples"
    elif continues:
        problem = "cannot continue a partial answer that may call tools: use whole samples"
    elif grammar and tools and sampling.tool_choice != "none" and not profile.calls_under_grammar:
        problem = f'never calls a tool under {grammar}: drop one of them, set tool_choice="none"'
    else:
        return
    raise ConfigError(f"{worker} {problem}, or use another worker.")


def constraint_fields(profile: Profile, worker: str, task: GenerateTask) -> dict[str, Any]:
    """The grammar and tool fields of a task that has passed `check_constraints`."""
    sampling, tools, choice = task.sampling, task.prompt.tools, task.sampling.tool_choice
    fields: dict[str, Any] = {}
    if grammar := grammar_of(sampling):
        if task.prompt.messages is None and not profile.raw_grammars:
            raise ConfigError(f"{worker} applies {grammar} to chats only: send messages.")
        fields = profile.grammars[grammar](getattr(sampling, grammar))
    # A server without tool_choice is kept from calling tools by not sending them.
    if not tools or (choice == "none" and profile.forces_calls is None):
        return fields
    if choice in ("auto", "none", "required"):
        fields |= {} if choice == "auto" else {"tool_choice": choice}
    elif profile.forces_calls == "by name":
        fields["tool_choice"] = {"type": "function", "function": {"name": choice}}
    else:
        fields["tool_choice"], tools = "required", tuple(tool for tool in tools if tool.name == choice)
    if not sampling.parallel_tool_calls and profile.single_calls:
        fields["parallel_tool_calls"] = False
    return fields | {"tools": list(map(tool_json, tools))}
