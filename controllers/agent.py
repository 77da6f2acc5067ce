import asyncio
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from pydantic import Field, PlainValidator, StrictInt, StrictStr

from scaffolding.controllers.common.arguments import InnerController, require_generator
from scaffolding.controllers.common.overrides import UNCONSTRAINED
from scaffolding.controllers.sample import Sample
from scaffolding.errors import BudgetExceeded, ConfigError, PromptTooLong
from scaffolding.runtime.context import Context
from scaffolding.tools.function import Tool, ToolLike, as_sources, sources_by_tool_name
from scaffolding.types.candidate import Candidate
from scaffolding.types.constraints import MustBe, Validated
from scaffolding.types.prompt import Message, Prompt, ToolCall, ToolSpec

_BUDGET_SPENT = "Error: The budget for tools is spent. Answer with what you have."


@dataclass(frozen=True)
class Agent(Validated):
    """Let the model call tools and read their results until it answers, as in ReAct (Yao et al., 2023).

    `controller` generates each turn. `first_tool_choice`, which is "required" or a tool's name, forces a call in the
    first turn. Tools are switched off in turn number `max_turns`, and after the budget has refused a call, so that the
    model answers with what it has. The result is the last turn, whose prompt holds the whole conversation.
    """

    controller: InnerController = Sample()
    _: KW_ONLY
    tools: Annotated[Sequence[ToolLike], PlainValidator(as_sources), MustBe("a list of tools")]
    max_turns: Annotated[StrictInt, Field(ge=2), MustBe("a whole number of at least 2")] = 8
    first_tool_choice: Annotated[StrictStr | None, MustBe("'required', the name of a tool, or None")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.tools:
            raise ConfigError("An Agent needs at least one tool, as in Agent(tools=[calculator]).")
        # This rejects duplicate names early. An MCP server's names are known only once it has started.
        sources_by_tool_name(tool for tool in self.tools if isinstance(tool, Tool))

    async def __call__(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        turn = prompt if isinstance(prompt, Candidate) else Candidate(prompt=prompt)
        if turn.prompt.messages is None:
            raise ConfigError("An Agent holds a conversation: give it a question or messages, not raw text or ids.")
        own_specs = await ctx.list_tools(self.tools)
        callers_tools = {spec.name for spec in turn.prompt.tools} - {spec.name for spec in own_specs}
        turn = _with_tools(turn, (*(spec for spec in turn.prompt.tools if spec.name in callers_tools), *own_specs))
        if not turn.tool_calls:
            choice = self.first_tool_choice or ctx.sampling.tool_choice
            start = turn if isinstance(prompt, Candidate) else turn.prompt
            forced = choice not in ("auto", "none")
            # The forced turn runs without the run's output format. Check now that the worker supports the format, or
            # the error would come only after a tool had run.
            if forced:
                require_generator(ctx, self.controller)
            turn = await ctx.run(self.controller, start, tool_choice=choice, **(UNCONSTRAINED if forced else {}))
        for number in range(2, self.max_turns + 1):
            if not turn.tool_calls or any(call.name in callers_tools for call in turn.tool_calls):
                return turn  # Only the caller can run the tools that came with the prompt.
            async with asyncio.TaskGroup() as group:
                calls = [group.create_task(self._result(ctx, call)) for call in turn.tool_calls]
            results = [call.result() for call in calls]
            last = number == self.max_turns or None in results
            try:
                turn = await ctx.run(self.controller, _reply(turn, results), tool_choice="none" if last else "auto")
            except (BudgetExceeded, PromptTooLong):
                break
            if last:
                break
        # A turn that still calls a tool is unfinished. Ending it with "length" keeps only an explicitly stated answer.
        return ctx.finish(turn.model_copy(update={"tool_calls": ()}), "length") if turn.tool_calls else turn

    async def _result(self, ctx: Context, call: ToolCall) -> str | None:
        """The tool's output, or None if the budget refused the call."""
        try:
            return await ctx.call_tool(call, self.tools)
        except BudgetExceeded:
            return None


def _with_tools(turn: Candidate, specs: tuple[ToolSpec, ...]) -> Candidate:
    return turn.model_copy(update={"prompt": turn.prompt.model_copy(update={"tools": specs})})


def _reply(turn: Candidate, results: list[str | None]) -> Prompt:
    """The conversation after `turn`, with one tool message for each of its calls."""
    first, *others = [
        Message(role="tool", content=_BUDGET_SPENT if result is None else result, tool_call_id=call.id)
        for call, result in zip(turn.tool_calls, results, strict=True)
    ]
    prompt = turn.reply(first.content, role="tool", tool_call_id=first.tool_call_id)
    return prompt.model_copy(update={"messages": (*(prompt.messages or ()), *others)})
