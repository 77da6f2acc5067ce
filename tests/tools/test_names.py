"""Workers see only tool names that OpenAI's API accepts, and everyone else sees the tool's own."""

import re

from scaffolding import Prompt, Sampling, ToolSpec
from scaffolding.controllers import Sample
from scaffolding.testing import ScriptedWorker

from tests.tools.helpers import call, run

NAMES = ["files.list", "files/list", "files_list", "git:log", "x" * 100, "x" * 101]


async def test_names_are_legal_for_the_worker_and_mapped_back():
    worker = ScriptedWorker(lambda task: call(task.sampling.tool_choice))
    prompt = Prompt("Q?", tools=[ToolSpec(name) for name in NAMES])
    for name in NAMES:
        turn = (await run(Sample(), worker, prompt=prompt, sampling=Sampling(tool_choice=name))).candidate
        assert (turn.tool_calls[0].name, turn.prompt) == (name, prompt)
        prompt = turn.reply("Done.", role="tool", tool_call_id=turn.tool_calls[0].id)
    seen = worker.tasks[-1].prompt
    sent = [tool.name for tool in seen.tools]
    assert len(set(sent)) == len(NAMES) and all(re.fullmatch(r"[\w-]{1,64}", name) for name in sent)
    assert sent[2:4] == ["files_list", "git_log"]
    assert [each.name for message in seen.messages for each in message.tool_calls] == sent[:-1]
