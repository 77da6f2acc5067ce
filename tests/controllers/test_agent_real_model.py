"""The loop on a real model and a real MCP server, with the call forced by a grammar."""

import json
import sys

from scaffolding import Sampling
from scaffolding.controllers import Agent, MajorityVote

from tests.support import ROOT, SMOL, need_module
from tests.tools.helpers import results, run, tool_spans

need_module("mcp")
need_module("llguidance")
from scaffolding.workers import McpTools, TorchWorker  # noqa: E402


async def test_a_vote_over_agents_on_an_mcp_server(tmp_path):
    tools = McpTools([sys.executable, ROOT / "tests/workers/mcp/server.py", tmp_path / "log"], only=["add"])
    vote = MajorityVote(Agent(tools=[tools], max_turns=2, first_tool_choice="add"), n=2)
    sampling = Sampling(temperature=0.3, max_tokens=48)
    result = await run(vote, TorchWorker(SMOL), prompt="What is 1234 + 4321?", sampling=sampling, seed=1)

    assert not result.errors
    for candidate in result.candidates:
        asked = [json.loads(call.arguments) for call in candidate.prompt.messages[1].tool_calls]
        assert asked
        assert results(candidate.prompt) == [str(each["a"] + each["b"]) for each in asked]
        assert candidate.text
    spans = result.trace.spans
    for call in tool_spans(result):
        first, second = [span for span in spans if span.kind == "generate" and span.path[0] == call.path[0]]
        assert call.source == second.source == first.id
        # The last token of a turn was never fed to the model.
        assert second.cached_tokens >= first.prompt_tokens + first.completion_tokens - 1
