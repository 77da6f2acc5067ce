"""Votes on which tool to call."""

import pytest

from scaffolding import Prompt, Sampling, Scaffold, ToolCall, ToolSpec
from scaffolding.answers import Calls, equivalent
from scaffolding.controllers import MajorityVote
from scaffolding.testing import ScriptedWorker

ADD = '{"tool_calls":[{"arguments":{"a":1,"b":2},"name":"add"}]}'


def call(arguments='{"a": 1, "b": 2}', name="add"):
    return ToolCall(name=name, arguments=arguments)


async def vote(script, kind=None):
    async with Scaffold(ScriptedWorker(script)) as scaffold:
        prompt, sampling = Prompt("Q", tools=[ToolSpec("add"), ToolSpec("sub")]), Sampling(max_tokens=5)
        return await scaffold.run(MajorityVote(n=len(script)), prompt, sampling=sampling, kind=kind or Calls())


async def test_calls_count_by_name_and_parsed_arguments():
    result = await vote([call(name="sub"), call('{"a": true, "b": 2}'), "3", call('{"b":2.0,"a":1}'), ["Hm", call()]])
    assert (result.answer, result.candidate.tool_calls[0].arguments) == (ADD, '{"b":2.0,"a":1}')


async def test_parallel_calls_count_together_in_any_order():
    result = await vote([call(), [call(), call()], [call(), call(name="sub")], [call(name="sub"), call()]])
    assert [each.name for each in result.candidate.tool_calls] == ["add", "sub"]


@pytest.mark.parametrize(
    ("script", "answer"),
    [
        ([call(), "Hm", "It is 0.5", "It is 1/2"], "0.5"),
        ([call(), "Hello!", "Good day."], "(text)"),
        ([call("{"), call("{"), call()], ADD),
        (["", "", call()], ADD),
        (["a b c d e f", "a b c d e f", call()], ADD),
    ],
)
async def test_replies_in_words_compete_and_broken_ones_abstain(script, answer):
    assert (await vote(script)).answer == answer


async def test_text_cannot_pass_for_a_call_and_invalid_json_abstains():
    result = await vote([ADD, "Hello", "[1]", call()], Calls(text="json"))
    assert [candidate.answer for candidate in result.candidates] == ["(text)", None, "[1]", ADD]


def test_equivalence():
    assert equivalent("0.5", "1/2", Calls())
    assert not equivalent(ADD, ADD.replace("add", "Add"), Calls(text="text"))
