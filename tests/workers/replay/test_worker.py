import asyncio
import gzip
import random
import subprocess
import sys

import pytest

from scaffolding import (
    Budget,
    Candidate,
    ConfigError,
    GenerateTask,
    Prompt,
    PromptError,
    Sampling,
    Scaffold,
)
from scaffolding.controllers import BeamSearch, BestOfN, MajorityVote, Sample
from scaffolding.testing import ScriptedWorker, check_worker
from scaffolding.workers import ReplayWorker, connect

from tests.support.recordings import row, written
from tests.support.scripts import run, spans

NUMBERED = [{"text": f"It is {k}", "score": k % 3, "tokens": 100 - 10 * k} for k in range(8)]


@pytest.fixture
def numbered(tmp_path):
    return written(tmp_path, row(*NUMBERED))


def replay(controller, path, **options):
    """With a worker for each role, as the command line makes them."""
    return run(controller, ReplayWorker(path), reward=ReplayWorker(path), **options)


def answers(candidates):
    return "".join(candidate.answer for candidate in candidates)


async def test_the_contract(tmp_path):
    class AtAnyTemperature(ReplayWorker):  # the suite checks streams and stops only where it can ask for greedy text
        capabilities = ReplayWorker.capabilities.model_copy(update={"sampling": frozenset({"stop", "temperature"})})

    story = "Zebras quietly juggle, and then " + "a boat sails past the old pier. " * 9
    scored = ["Yes.", "The sea was calm, and the boat came home long before the storm did. " * 3]
    samples = [{"text": story, "logprobs": [-0.5] * 60}, *({"text": text, "score": 1} for text in scored)]
    path = written(tmp_path, row(*samples))
    for worker in ReplayWorker(path), AtAnyTemperature(path), AtAnyTemperature(path, tokens_per_second=2000):
        await check_worker(worker, "Q?")


@pytest.mark.parametrize("capacity", [1, 3, 1024])
@pytest.mark.parametrize("controller", [MajorityVote(n=8), BestOfN(n=8)])
async def test_the_kth_sample_is_the_kth_recording(numbered, controller, capacity):
    worker = ReplayWorker(numbered, tokens_per_second=20_000)  # so the last finishes first
    worker.capacity = capacity
    result = await run(controller, worker, reward=worker)
    assert answers(result.candidates) == "01234567"


@pytest.mark.parametrize("seed", range(5))
async def test_a_branch_that_starts_late_keeps_its_turn(numbered, seed):
    draws = random.Random(seed)

    async def dawdle(ctx, prompt):
        for _ in range(draws.randrange(20)):
            await asyncio.sleep(0)
        return await ctx.generate(prompt)

    assert answers((await replay(MajorityVote(dawdle, n=8), numbered)).candidates) == "01234567"


async def test_each_run_starts_from_the_first_recording(numbered):
    async with Scaffold(connect(f"replay:{numbered}")) as scaffold:
        results = await asyncio.gather(*(scaffold.run(Sample(), "Q?", seed=1) for _ in range(3)))
    assert answers(results) == "000"


@pytest.mark.parametrize("capacity", [1, 1024])
async def test_nested_methods_get_consecutive_recordings(numbered, capacity):
    worker = ReplayWorker(numbered, tokens_per_second=20_000)
    worker.capacity = capacity
    result = await run(MajorityVote(BestOfN(n=4), n=2), worker, reward=worker)
    assert [answers(each.candidates) for each in result.candidates] == ["0123", "4567"]
    assert answers(result.candidates) == "25"


async def test_no_recording_is_served_twice_across_prompts_and_roles(numbered, tmp_path):
    async def mixed(ctx, prompt):
        drawn = [
            await ctx.generate(prompt),
            await ctx.generate("Q?\n\nBe brief."),
            await ctx.generate(prompt, role="same"),
            await ctx.generate(prompt, role="other"),
        ]
        return drawn[0].among(drawn)

    other = written(tmp_path, row("It is 9", "It is 8"), name="other.jsonl")
    result = await replay(mixed, numbered, roles={"same": ReplayWorker(numbered), "other": ReplayWorker(other)})
    assert answers(result.candidates) == "0129"


@pytest.mark.parametrize("controller", [MajorityVote(n=9), MajorityVote(BestOfN(n=3), n=3)])
async def test_running_out_ends_the_run(numbered, controller):
    with pytest.raises(ConfigError, match=r"has 8 samples of 'Q\?', and this run asks for more"):
        await replay(controller, numbered)


async def test_a_wrapped_worker_serves_flat_votes_and_refuses_nested_ones(numbered):
    worker = ReplayWorker(numbered)
    assert (await worker.generate(GenerateTask(prompt=Prompt("Q?"), path=(3, 0)), print)).text == "It is 3"
    with pytest.raises(ConfigError, match="nested"):
        await worker.generate(GenerateTask(prompt=Prompt("Q?"), path=(3, 1, 0)), print)


@pytest.mark.parametrize("instruction", [None, "Box it.", "Think.\n\nThen box it."])
@pytest.mark.parametrize(("question", "answer"), [("Add 1", "1"), ("Add 12", "2"), ("Add 1\n\nand 2", "3")])
async def test_a_question_is_not_taken_for_one_that_it_begins_with(tmp_path, question, answer, instruction):
    rows = row("1", question="Add 1"), row("2", question=" Add 12\n"), row("3", question="Add 1\r\n\r\nand 2")
    result = await replay(Sample(), written(tmp_path, *rows), prompt=question, instruction=instruction)
    assert result.answer == answer


async def test_an_unknown_question_is_named(numbered):
    with pytest.raises(PromptError, match=r"no recording of the question 'Q\? Really\?'"):
        await replay(MajorityVote(n=2), numbered, prompt="Q? Really?")


async def test_rows_of_one_question_are_pooled_but_one_run_counts_once(tmp_path):
    rows = row("1", "2", seed=5), row("1"), row("1", "2", "3", seed=5), row("4", seed=5), row("1", seed=6)
    path = written(tmp_path, *rows)
    assert answers((await replay(MajorityVote(n=6), path)).candidates) == "123141"
    with pytest.raises(ConfigError, match="has 6 samples"):
        await replay(MajorityVote(n=7), path)


@pytest.fixture
def long(tmp_path):
    return written(tmp_path, row(*[{"text": "Well, it is 7", "tokens": 5000}] * 4))


async def test_the_default_max_tokens_cuts_nothing(long):
    result = await replay(MajorityVote(n=4), long, sampling=Sampling())
    assert (result.answer, result.usage.completion_tokens, result.candidate.finish_reason) == ("7", 20_000, "end")


@pytest.mark.parametrize(("limit", "text"), [(1024, "We"), (2500, "Well, ")])
async def test_a_given_max_tokens_cuts_in_proportion(long, limit, text):
    cut = (await replay(Sample(), long, sampling=Sampling(max_tokens=limit))).candidate
    assert (cut.text, cut.tokens, cut.finish_reason, cut.answer) == (text, limit, "length", None)


@pytest.mark.parametrize(("tokens", "reasons"), [(12_000, ["end", "end"]), (10_000, ["end", "end"]), (900, ["length"])])
async def test_token_budgets_stay_hard(long, tokens, reasons):
    result = await replay(MajorityVote(n=4), long, budget=Budget(tokens=tokens))
    assert [candidate.finish_reason for candidate in result.candidates] == reasons
    assert (result.usage.completion_tokens, result.stop_reason) == (tokens, "budget")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 0}, "cannot honour the sampling option temperature"),
        ({"logprobs": True}, "no log-probabilities.*--reward replay:"),
        ({"confidence": True}, "no confidences"),
    ],
)
async def test_what_was_not_recorded_is_refused(numbered, options, message):
    with pytest.raises(ConfigError, match=message):
        await replay(Sample(), numbered, sampling=Sampling(**options))


@pytest.fixture
async def virtual_time(monkeypatch):
    """The running loop jumps to its next timer rather than waiting for it. Start workers first: threads do not jump."""
    loop = asyncio.get_running_loop()

    def begin():
        now, select = [loop.time()], loop._selector.select

        def jump(timeout):
            now[0] += timeout or 0
            return select(0 if timeout else timeout)

        monkeypatch.setattr(loop, "time", lambda: now[0])
        monkeypatch.setattr(loop._selector, "select", jump)
        return loop.time

    return begin


@pytest.mark.parametrize("streamed", [False, True])
async def test_samples_take_simulated_time_and_a_cancelled_one_counts_its_tokens(long, virtual_time, streamed):
    async def one(ctx, prompt):
        if not streamed:
            return await ctx.generate(prompt)
        async with ctx.stream(prompt) as stream:
            assert "".join([delta.text async for delta in stream]) == "Well, it is 7"
        return stream.candidate

    async def impatient(ctx, prompt):
        whole = await ctx.run(one, prompt)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ctx.run(one, prompt), 20.01)
        return whole

    async with Scaffold(ReplayWorker(long, tokens_per_second=50)) as scaffold:
        clock = virtual_time()
        began = clock()
        result = await scaffold.run(impatient, "Q?")
        assert clock() - began == pytest.approx(120.01)
    assert [(span.completion_tokens, span.text) for span in spans(result, "generate")] == [
        (5000, "Well, it is 7"),
        (1000, "We"),
    ]


@pytest.fixture
def twins(tmp_path):
    return written(tmp_path, row(*({"text": "It is 1", "score": score} for score in (3, -1, 8, 2))))


async def test_equal_texts_keep_their_own_scores_in_any_order(twins):
    async def backwards(ctx, prompt):
        samples = await ctx.gather(Sample(), [prompt] * 4)
        return samples[0].among([await ctx.score(sample) for sample in reversed(samples)])

    assert [each.score for each in (await replay(backwards, twins)).candidates] == [2, 8, -1, 3]
    assert [each.score for each in (await replay(BestOfN(BestOfN(n=2), n=2), twins)).candidates] == [3, 8]


async def test_another_generators_text_is_scored_only_if_its_score_is_certain(numbered, tmp_path):
    assert (await run(BestOfN(n=1), ScriptedWorker("It is 5"), reward=ReplayWorker(numbered))).score == 2
    with pytest.raises(ConfigError, match="no score for 'It is 55'"):
        await run(BestOfN(n=1), ScriptedWorker("It is 55"), reward=ReplayWorker(numbered))
    twins = written(tmp_path, row({"text": "1", "score": 1}, {"text": "1", "score": 2}))
    with pytest.raises(ConfigError, match="several scores"):
        await run(BestOfN(n=1), ScriptedWorker("1"), reward=ReplayWorker(twins))


async def test_a_missing_score_ends_the_run(tmp_path):
    with pytest.raises(ConfigError, match="no score for 'It is 2'"):
        await replay(BestOfN(n=2), written(tmp_path, row({"text": "It is 1", "score": 1}, "It is 2")))


@pytest.fixture
def stepped(tmp_path):
    first = {"text": "a\n\nb\n\nIt is 1", "step_scores": [0.1, 0.2, 0.3], "tokens": 9}
    return written(tmp_path, row(first, {"text": "c\n\nIt is 2", "step_scores": [0.9, 0.05], "tokens": 7}))


@pytest.mark.parametrize(("text", "score"), [("a", 0.1), ("a\n\n", 0.1), ("a\n\nb\n\n", 0.2), ("c\n\nIt is 2", 0.05)])
async def test_a_prefix_has_its_last_steps_score(stepped, text, score):
    result = await replay(lambda ctx, prompt: ctx.score(Candidate(prompt=prompt, text=text)), stepped)
    assert result.score == score


async def test_part_of_a_step_has_no_score(stepped):
    with pytest.raises(ConfigError, match="no score"):
        await replay(lambda ctx, prompt: ctx.score(Candidate(prompt=prompt, text="c\n\nIt")), stepped)


async def test_samples_can_be_grown_in_steps_but_not_branched(stepped):
    result = await replay(MajorityVote(BeamSearch(n=1, branching=1), n=2), stepped)
    assert [(each.text, each.score, each.tokens) for each in result.candidates] == [
        ("a\n\nb\n\nIt is 1", 0.3, 9),
        ("c\n\nIt is 2", 0.05, 7),
    ]
    with pytest.raises(ConfigError, match="needs a live model"):
        await replay(BeamSearch(n=2, branching=2), stepped)


async def test_a_recorded_search_keeps_its_order_of_ties(tmp_path):
    def round_of(kept, **scores):
        paths = [{"text": "".join(f"{step}\n" for step in name), "score": score} for name, score in scores.items()]
        return {"candidates": paths, "kept": ["".join(f"{step}\n" for step in name) for name in kept]}

    steps = [round_of("ca", a=1, b=0, c=2), round_of(["cy", "cz"], cx=0, cy=5, cz=5, aw=5)]
    path = written(tmp_path, row(steps=steps))
    result = await replay(BeamSearch(n=8, branching=4, step="\n", max_steps=2), path)
    assert [each.text for each in result.candidates] == ["c\nx\n", "c\ny\n", "c\nz\n", "a\nw\n"]
    assert result.text == "c\ny\n"
    with pytest.raises(ConfigError, match="n=8, branching=4, max_steps=2"):
        await replay(BeamSearch(n=3, branching=1, step="\n", max_steps=2), path)
    with pytest.raises(ConfigError, match=r"do not end at '\\n\\n'.*n=8, branching=4, max_steps=2, step='\\n'"):
        await replay(BeamSearch(n=8, branching=4), path)


async def test_a_cut_sample_has_no_score_and_the_error_names_the_limit(numbered):
    with pytest.raises(ConfigError, match="cut short: drop or raise max_tokens"):
        await replay(BestOfN(n=2), numbered, sampling=Sampling(max_tokens=50))


async def test_gzip_is_told_by_content_and_windows_habits_do_no_harm(numbered, tmp_path):
    packed = tmp_path / "packed.jsonl"
    packed.write_bytes(gzip.compress(b"\xef\xbb\xbf" + numbered.read_bytes().replace(b"\n", b"\r\n\r\n")))
    assert answers((await replay(MajorityVote(n=3), packed)).candidates) == "012"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read .*No such file"),
        (b"\n", "holds no recordings"),
        (b'{"question": "Q?", "samples": []}\n\n{"question": "Q?"', "line 3 is not a recording"),
        (b'{"question": "Q?", "answer": "4"}', "line 1 .* samples: Field required"),
        (b'{"question": "Q?", "samples": [{"text": "", "tokens": -1}]}', r"samples\.0\.tokens"),
        (b'{"question": "Q?", "samples": [{"text": "", "tokens": 2, "confidences": [1]}]}', "each of the 2 tokens"),
        (b'{"version": 2, "question": "Q?", "samples": 5}', "reads version 1, not 2"),
        (gzip.compress(b'{"question": "Q?", "samples": []}', mtime=0)[:-9], "incomplete gzip"),
    ],
)
async def test_a_bad_file_is_named_with_its_line(tmp_path, content, message):
    if content:
        (tmp_path / "bad").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        await replay(Sample(), tmp_path / "bad")


@pytest.mark.parametrize("speed", [0, -1, float("nan"), "fast"])
def test_a_bad_speed_is_refused(speed):
    with pytest.raises(ConfigError, match="tokens_per_second"):
        ReplayWorker("file", tokens_per_second=speed)


def test_it_imports_no_torch():
    code = "import sys, scaffolding.workers as w; w.connect('replay:file'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


THOUGHT = "Is it \\boxed{12}? Question: is it? No. " + "Wait. " * 30 + "</think>The answer is 19.\nQuestion: 1 + 1? 2"


@pytest.mark.parametrize("opener", [{"thought_opener": "<think>"}, {}], ids=["recorded", "inferred"])
async def test_a_thought_is_skipped_by_stop_strings_and_casts_no_vote_when_cut(tmp_path, opener):
    path = written(tmp_path, row({"text": THOUGHT, "tokens": 100, **opener}))
    stopped = await replay(Sample(), path, sampling=Sampling(stop="Question:"))
    assert (stopped.answer, stopped.final_text) == ("19", "The answer is 19.\nQuestion:")
    cut = await replay(Sample(), path, sampling=Sampling(max_tokens=40))
    assert (cut.answer, cut.cut_off, cut.final_text) == (None, 1, "")

    async def one_step(ctx, prompt):
        return await ctx.generate(prompt, stop="Question:")

    assert (await replay(one_step, path)).text == "Is it \\boxed{12}? Question:"


@pytest.mark.parametrize(
    ("others", "fields", "answer"),
    [
        (["Hm.</think>19"] * 2, {}, None),
        (["Hm.</think>19", "19", "19"], {}, "12"),
        (["<think>Hm.</think>19"] * 2, {}, "12"),
        (["Hm.</think>19"] * 2, {"thought_opener": ""}, "12"),
    ],
)
async def test_a_cut_off_sample_without_a_recorded_opener_has_that_of_most_others(tmp_path, others, fields, answer):
    cut = {"text": "First try: \\boxed{12}. Wait", "finish_reason": "length", **fields}
    assert (await replay(Sample(), written(tmp_path, row(cut), row(*others, question="Other?")))).answer == answer


async def test_thinking_controls_pass_only_where_the_samples_agree_with_them(tmp_path):
    plain = written(tmp_path, row("It is 4"), name="plain.jsonl")
    thinking = written(tmp_path, row("<think>Hm.</think>It is 4"))
    for path, options in (plain, {"thinking": False, "reasoning_effort": "low"}), (thinking, {"thinking": True}):
        assert (await replay(Sample(), path, sampling=Sampling(**options))).answer == "4"
    for options, cause in [
        ({"thinking": False}, "cannot turn thinking off"),
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"chat_template_kwargs": {"a": 1}}, "chat_template_kwargs"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            await replay(Sample(), thinking, sampling=Sampling(**options))


@pytest.mark.parametrize("controller", [MajorityVote(n=2), BeamSearch(n=2, branching=1)], ids=str)
@pytest.mark.parametrize("budget", [None, Budget(tokens=24_000)], ids=["unlimited", "just enough"])
async def test_without_a_limit_long_samples_come_whole(tmp_path, controller, budget):
    samples = [
        {"text": f"{'So. ' * 50}\n\nIt is {k}", "tokens": tokens, "step_scores": [k, k]}
        for k, tokens in enumerate([4000, 20_000])
    ]
    result = await replay(controller, written(tmp_path, row(*samples)), budget=budget)
    assert (sorted(answers(result.candidates)), result.cut_off, result.stop_reason) == (["0", "1"], 0, "done")
    assert result.usage.completion_tokens == 24_000
