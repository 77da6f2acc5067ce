"""Real controllers on third-party recordings reproduce the figures that were computed from those files."""

import os

import pytest

from scaffolding import Sampling, Scaffold
from scaffolding.answers.grouping import group
from scaffolding.answers.kinds import resolve_kind
from scaffolding.controllers import BeamSearch, BestOfN, MajorityVote
from scaffolding.workers import ReplayWorker

from tests.support.recordings import needs_shared, shared

pytestmark = needs_shared

STRIDE = 1 if os.environ.get("REPLAY_ALL") else 25  # of the two large tests


class LastLine:
    def extract(self, text):
        return text.strip().rpartition("\n")[2] or None

    def equivalent(self, a, b):
        return a == b


class Verbatim(LastLine):
    def extract(self, text):
        return text or None


async def replayed(controller, path, rows, **options):
    async with Scaffold(ReplayWorker(path), ReplayWorker(path)) as scaffold:
        questions = [row["question"] for row in rows]
        results = scaffold.map(controller, questions, concurrency=4, **options)
        for row in rows:
            result = await anext(results)
            assert result.stop_reason == "done", result.errors[-1]
            yield row, result
        await results.aclose()


async def is_right(row, result):
    """As `eval` grades. `answers.equivalent` would give up on a busy machine."""
    return await group(resolve_kind("math"), [row["answer"], result.answer]) == [[0, 1]]


@pytest.mark.parametrize(("controller", "expected"), [(MajorityVote(n=8), 94), (BestOfN(n=8), 96)])
async def test_100_math_problems(controller, expected):
    pairs = [pair async for pair in replayed(controller, *shared("math100_qwen-rm"), instruction="Box the answer.")]
    assert sum([await is_right(*pair) for pair in pairs]) == expected
    field = "score" if isinstance(controller, BestOfN) else "text"
    for row, result in pairs:
        assert [getattr(each, field) for each in result.candidates] == [sample[field] for sample in row["samples"]]


async def test_game_of_24_by_vote_and_by_any_sample():
    voted = any_right = 0
    async for row, result in replayed(MajorityVote(n=100), *shared("game24-cot_gpt-4"), kind=LastLine()):
        correct = {sample["text"]: sample["correct"] for sample in row["samples"]}
        voted += correct[result.text]
        any_right += any(correct[candidate.text] for candidate in result.candidates)
    assert (voted, any_right) == (9, 49)


def kept_by(result):
    """The paths that each round grew from, and the best five of the last."""
    spans, texts, parents = result.trace.spans, {None: ""}, {}
    for span in (span for span in spans if span.kind == "generate"):
        texts[span.id] = texts[span.source] + span.text
        parents.setdefault(texts[span.source].count("\n"), {})[texts[span.source]] = None
    final = sorted(result.candidates, key=lambda path: -path.score)[:5]
    return [*(list(parents[depth]) for depth in (1, 2, 3)), [path.text for path in final]]


async def test_game_of_24_search_keeps_the_recorded_paths():
    path, rows = shared("game24-beam5_gpt-4")
    rows = rows[37 % STRIDE :: STRIDE]  # the 38th kept one path twice, which our beam keeps once
    widest = max(len(step["candidates"]) for row in rows for step in row["steps"])
    search = BeamSearch(n=5 * widest, branching=widest, step="\n", max_steps=4)
    async for row, result in replayed(search, path, rows, kind=LastLine()):
        assert kept_by(result) == [list(dict.fromkeys(step["kept"])) for step in row["steps"]], row["id"]
        assert result.text == row["samples"][0]["text"]


EXACT = {"phi-4-reasoning": 472, "nemotron-nano-9b-v2": 478, "gpt-oss-20b": 480}  # right of 500, by exact match


@pytest.mark.parametrize("model", EXACT)
async def test_math_500_by_exact_match(model):
    path, rows = shared(f"math500_{model}")
    assert sum(row["source_majority"] == row["source_answer"] for row in rows) == EXACT[model]
    async for row, result in replayed(MajorityVote(n=80), path, rows[::STRIDE], kind=Verbatim()):
        assert result.answer == row["source_majority"]
        assert result.usage.completion_tokens == sum(sample["tokens"] for sample in row["samples"])


@pytest.mark.parametrize("model", EXACT if STRIDE == 1 else ["nemotron-nano-9b-v2"])  # the one with the least margin
async def test_math_500_by_value(model):
    """On all rows: merging spellings can also lift a wrong answer past the right one, so a subset may be lower."""
    right = sum([await is_right(*pair) async for pair in replayed(MajorityVote(n=80), *shared(f"math500_{model}"))])
    print(f"{model}: {right} of 500")
    assert right >= EXACT[model]


async def test_a_process_rewards_steps_are_scored_as_recorded():
    search = MajorityVote(BeamSearch(n=1, branching=1, max_steps=1000), n=4)
    path, rows = shared("math10_llama-3.2-3b_prm")
    async for row, result in replayed(search, path, rows, sampling=Sampling(max_tokens=4096)):
        assert [each.text for each in result.candidates] == [sample["text"] for sample in row["samples"]]
        scores = [span for span in result.trace.spans if span.kind == "score"]
        for index, sample in enumerate(row["samples"]):
            assert [span.score for span in scores if span.path[0] == index] == sample["step_scores"]
