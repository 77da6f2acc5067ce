"""What a trace records about where each candidate came from."""

import asyncio
import gc
import pickle
import tracemalloc

import pytest

from scaffolding import Candidate, Prompt, Scaffold, ScoreTask
from scaffolding.controllers import BestOfN, MajorityVote, Sample
from scaffolding.testing import ScriptedWorker


async def traced(controller, script, prompt="Q", reward=None):
    async with Scaffold(ScriptedWorker(script), reward or (lambda candidate: len(candidate.text))) as scaffold:
        return await scaffold.run(controller, prompt, seed=7)


def starts(result):
    spans = result.trace.spans
    return {
        span.text: (None if span.source is None else spans[span.source].text, span.offset, span.inserted, span.prompt)
        for span in spans
        if span.kind == "generate"
    }


async def test_a_generation_names_what_it_continues():
    async def grow(ctx, prompt):
        one = await ctx.generate(prompt)
        two = await ctx.generate(await ctx.score(ctx.finish(one, "stop").among([one])))
        await ctx.generate(two.append("X").append("Y"))
        await ctx.generate(two.model_copy(update={"text": "one tw"}).append("Z"))
        await ctx.generate(two.model_copy(update={"text": "on"}))
        await ctx.run(Sample(), two.append("!").reply("Sure?"))
        return await ctx.generate("Another question")

    result = await traced(grow, ["one ", "two", "appended", "edited", "cut back", "replied", "apart"])
    assert starts(result) == {
        "one ": (None, 0, "", None),
        "two": ("one ", 4, "", None),
        "appended": ("two", 3, "XY", None),
        "edited": ("two", 2, "Z", None),
        "cut back": ("two", -2, "", None),
        "replied": ("two", 0, "", "Sure?"),
        "apart": (None, 0, "", "Another question"),
    }
    assert (result.trace.question, result.trace.seed) == ("Q", 7)


async def test_what_is_built_by_hand_is_known_by_its_text():
    async def by_hand(ctx, prompt):
        one = await ctx.generate(prompt)
        two = await ctx.generate(Candidate(prompt=prompt, text=one.text))
        await ctx.generate([{"role": "assistant", "content": two.text.strip()}, {"role": "user", "content": "Go on"}])
        await ctx.generate(Candidate(prompt=prompt, text="unheard of"))
        return Candidate(prompt=prompt, text=two.text)

    result = await traced(by_hand, ["one ", "two\n", "three", "four"])
    assert starts(result) == {
        "one ": (None, 0, "", None),
        "two\n": ("one ", 4, "", None),
        "three": ("two\n", 0, "", "Go on"),
        "four": (None, 0, "unheard of", None),
    }
    assert result.trace.spans[result.trace.spans[0].source].text == "two\n"


@pytest.mark.parametrize("passed", [lambda c: c, lambda c: Candidate(prompt=c.prompt, text=c.text)])
async def test_branches_with_the_same_text_stay_apart(passed):
    async def twice(ctx, prompt):
        return await ctx.generate(passed(await ctx.generate(prompt)))

    spans = (await traced(MajorityVote(twice, n=4), "1 ")).trace.spans
    seconds = [span for span in spans if span.kind == "generate" and span.source is not None]
    assert [spans[span.source].path for span in seconds] == [(0, 0), (1, 0), (2, 0), (3, 0)]


async def test_scores_and_controllers_name_their_generations():
    spans = (await traced(BestOfN(n=3), ["1", "333", "22"])).trace.spans
    assert {spans[span.source].text: span.score for span in spans if span.kind == "score"} == {
        "1": 1,
        "333": 3,
        "22": 2,
    }
    assert spans[spans[0].source].text == "333"
    assert [spans[index].text for index in spans[0].among] == ["1", "333", "22"]


async def test_a_fork_of_a_stream_says_how_far_it_had_got():
    async def fork(ctx, prompt):
        async with ctx.stream(prompt) as stream:
            await anext(stream)
            seen = stream.candidate
            async for _ in stream:
                pass
        return await ctx.generate(seen.append("?"))

    async with Scaffold(ScriptedWorker(["a b c d e f g h", "probe"], delay=0.001)) as scaffold:
        result = await scaffold.run(fork, "Q")
    source, offset, inserted, _ = starts(result)["probe"]
    assert source == "a b c d e f g h" and 0 < offset < len(source)
    assert source[:offset] + inserted + "probe" == result.text


async def test_a_candidate_from_another_run_is_not_mistaken_for_one_of_this():
    earlier = (await traced(Sample(), "earlier ")).candidate
    assert starts(await traced(Sample(), "later", earlier)) == {"later": (None, 0, "earlier ", None)}


@pytest.mark.filterwarnings("error")
async def test_a_candidate_is_the_same_value_as_without_its_origin():
    made = (await traced(Sample(), "It is 4")).candidate
    plain = Candidate(prompt=Prompt("Q"), text="It is 4", answer="4", finish_reason="end", tokens=3)
    for one, other in [(made, plain), (made.append("."), plain.append(".")), (made.reply("?"), plain.reply("?"))]:
        assert one == other and hash(one) == hash(other) and repr(one) == repr(other) and dict(one) == dict(other)
        assert one.model_dump_json() == other.model_dump_json()
        assert one.model_copy(deep=True) == pickle.loads(pickle.dumps(one)) == other
    assert ScoreTask(candidate=made).model_dump_json() == ScoreTask(candidate=plain).model_dump_json()


@pytest.mark.slow
@pytest.mark.parametrize(
    "extend",
    [
        lambda path: path.append("."),
        lambda path: Candidate(prompt=path.prompt, text=path.text + "."),
        lambda path: path.model_copy(update={"text": path.text.swapcase()}),
    ],
)
def test_a_trace_grows_in_proportion_to_a_path(extend):
    def held_after(steps):
        async def chain(ctx, prompt):
            path = Candidate(prompt=prompt)
            for _ in range(steps):
                path = await ctx.generate(extend(path))
                worker.tasks.clear()
            return path

        async def run():
            async with Scaffold(worker) as scaffold:
                return await scaffold.run(chain, "Q", kind=Unread())

        tracemalloc.start()
        result = asyncio.run(run())
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert len(result.text) >= 1000 * steps
        return held

    class Unread:
        extract = equivalent = staticmethod(lambda *_: None)

    worker = ScriptedWorker("x" * 1000)
    assert held_after(200) < 6 * held_after(50)  # 4 if linear, 16 if quadratic
