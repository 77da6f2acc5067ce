import asyncio
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from scaffolding.controllers.common.overrides import UNFORMATTED
from scaffolding.controllers.common.requirements import need_generator
from scaffolding.controllers.sample import Sample
from scaffolding.errors import BudgetExceeded, ConfigError, PromptTooLong
from scaffolding.runtime.context import Context, Controller
from scaffolding.tools.function import Tool, ToolLike, as_sources, by_name
from scaffolding.types.base import check_controller, check_count, check_type
from scaffolding.types.candidate import Candidate
from scaffolding.types.prompt import Message, Prompt, ToolCall, ToolSpec

_SPENT = "Error: The budget for tools is spent. Answer with what you have."


@dataclass(frozen=True)
class Agent:
    """Let the model call tools and read their results until it answers, as in ReAct (Yao et al., 2023).

    `controller` writes each turn. `first_tool_choice`, "required" or a name, forces a call in the first. Turn number
    `max_turns` may call nothing, and neither may the one after a refused call, so that the model answers with what it
    has. The last turn is returned, and its prompt is the whole conversation.
    """

    controller: Controller = Sample()
    _: KW_ONLY
    tools: Sequence[ToolLike]
    max_turns: int = 8
    first_tool_choice: str | None = None

    def __post_init__(self) -> None:
        check_controller(self.controller)
        check_count("max_turns", self.max_turns, least=2)
        check_type("first_tool_choice", self.first_tool_choice, str, optional=True)
        object.__setattr__(self, "tools", as_sources(self.tools))
        if not self.tools:
            raise ConfigError("An Agent needs at least one tool, as in Agent(tools=[calculator]).")
        by_name(tool for tool in self.tools if isinstance(tool, Tool))  # a server's names are known once it runs

    async def __call__(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        turn = prompt if isinstance(prompt, Candidate) else Candidate(prompt=prompt)
        if turn.prompt.messages is None:
            raise ConfigError("An Agent holds a conversation: give it a question or messages, not raw text or ids.")
        ours = await ctx.list_tools(self.tools)
        theirs = {spec.name for spec in turn.prompt.tools} - {spec.name for spec in ours}
        turn = _offering(turn, (*(spec for spec in turn.prompt.tools if spec.name in theirs), *ours))
        if not turn.tool_calls:
            choice = self.first_tool_choice or ctx.sampling.tool_choice
            start = turn if isinstance(prompt, Candidate) else turn.prompt
            forced = choice not in ("auto", "none")
            if forced:  # or a format that the worker lacks would be refused only once a tool had run
                need_generator(ctx, self.controller)
            turn = await ctx.run(self.controller, start, tool_choice=choice, **(UNFORMATTED if forced else {}))
        for number in range(2, self.max_turns + 1):
            if not turn.tool_calls or any(call.name in theirs for call in turn.tool_calls):
                return turn  # only the caller can run the tools that came with the prompt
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
        # A turn that still wants a tool is unfinished, so it has an answer only if it states one outright.
        return ctx.finish(turn.model_copy(update={"tool_calls": ()}), "length") if turn.tool_calls else turn

    async def _result(self, ctx: Context, call: ToolCall) -> str | None:
        try:
            return await ctx.call_tool(call, self.tools)
        except BudgetExceeded:
            return None


def _offering(turn: Candidate, specs: tuple[ToolSpec, ...]) -> Candidate:
    return turn.model_copy(update={"prompt": turn.prompt.model_copy(update={"tools": specs})})


def _reply(turn: Candidate, results: list[str | None]) -> Prompt:
    first, *others = [
        Message(role="tool", content=_SPENT if result is None else result, tool_call_id=call.id)
        for call, result in zip(turn.tool_calls, results, strict=True)
    ]
    prompt = turn.reply(first.content, role="tool", tool_call_id=first.tool_call_id)
    return prompt.model_copy(update={"messages": (*(prompt.messages or ()), *others)})
