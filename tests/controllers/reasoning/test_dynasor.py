import asyncio

import pytest

from scaffolding import Budget, Candidate, ConfigError, Prompt, Sampling, WorkerError
from scaffolding.controllers import Dynasor, MajorityVote
from scaffolding.testing import ScriptedWorker

from tests.support.scripts import forever, run, spans, words


def is_probe(task):
    return task.prefix.endswith("\\boxed{")


def thinker(*probes, opening="", length=40, slow=None, **options):
    """It writes `length` words and then 99. In chunks of four, the k-th probe gets the k-th reply."""

    async def script(task):
        written = task.prefix.count("word")
        for _ in range(20 if slow == is_probe(task) else 0):
            await asyncio.sleep(0)
        if is_probe(task):
            return probes[written // 4 - 1]
        return ("" if task.prefix else opening) + words(length - written) + "99"

    return ScriptedWorker(script, **options)


@pytest.mark.parametrize("slow", [True, False])
@pytest.mark.parametrize("options", [{}, {"capacity": 1}, {"delay": 0.0001}])
@pytest.mark.parametrize(
    ("probes", "chunks"),
    [
        (["7}"] * 3, 3),
        (["5}", "7}", r"\frac{14}{2}} Done.", "7}"], 4),
        (["7}", "7}", "7} Wait, is it?", "7}", "7}", "7}"], 6),
        (["7}", "}", "7}", "7", "7}", "7}", "7}"], 7),
        (["7}", "7}", WorkerError("lost"), "7}", "7}", "7}"], 6),
    ],
)
async def test_it_stops_at_the_first_window_of_sure_and_equal_probes(probes, chunks, slow, options):
    worker = thinker(*probes, slow=slow, **options)
    result = await run(Dynasor(chunk_tokens=4), worker)
    assert result.text == words(4 * chunks) + "\n\nThe final answer is \\boxed{7}"
    assert (result.answer, result.candidate.finish_reason, worker.in_flight) == ("7", "end", 0)
    assert result.errors == tuple(probe for probe in probes if isinstance(probe, Exception))


async def test_without_agreement_the_model_finishes_and_usage_counts_the_probes():
    result = await run(Dynasor(chunk_tokens=4), thinker("1}", "2} so", "3}", length=12))
    assert result.text == words(12) + "99"
    assert (result.usage.samples, result.usage.completion_tokens) == (4 + 3, 13 + 4)


async def test_a_probe_runs_beside_the_next_chunk_and_cancels_it():
    started = asyncio.Event()

    async def script(task):
        if is_probe(task):
            await started.wait()
            return "7}"
        if task.prefix:
            started.set()
            await forever()
        return words(9)

    worker = ScriptedWorker(script)
    result = await run(Dynasor(window=1, chunk_tokens=4), worker)
    assert [span.status for span in spans(result, "generate")] == ["ok", "ok", "cancelled"]
    probe = worker.tasks[1].sampling
    assert (probe.max_tokens, probe.temperature, probe.top_p) == (20, 0.6, 0.95)


@pytest.mark.parametrize(
    ("opening", "marker", "closing"),
    [
        ("<think>", None, "\n</think>"),
        ("<thinking>", None, "\n</thinking>"),
        ("", "</think>", "\n</think>"),
        ("<think></think>", "</think>", ""),
        ("", None, ""),
    ],
)
async def test_a_thinking_block_is_closed_once(opening, marker, closing):
    result = await run(Dynasor(window=1, chunk_tokens=4, end_of_thinking=marker), thinker("7}", opening=opening))
    assert (result.text, result.answer) == (f"{opening}{words(4)}{closing}\n\nThe final answer is \\boxed{{7}}", "7")


class Shouts:
    def extract(self, text):
        return "red" if "RED" in text else None

    def equivalent(self, a, b):
        return a == b


@pytest.mark.parametrize(
    ("kind", "probes", "answer"),
    [
        ("choice", ["42}", "42}", "(b)}", r"\text{B}}"], "B"),
        ("text", ["no}", "north}", "NORTH}", "North}"], "NORTH"),
        (Shouts(), ["1}", "1}", "RED}", "RED!}"], "red"),
    ],
)
async def test_probes_are_read_by_the_runs_kind(kind, probes, answer):
    result = await run(Dynasor(window=2, chunk_tokens=4), thinker(*probes), kind=kind)
    assert (result.answer, result.candidate.tokens) == (answer, 12 if kind == "text" else 16)


async def test_a_spent_budget_gives_the_latest_probes_answer():
    result = await run(Dynasor(chunk_tokens=4), thinker("5}", "6}", "7}"), budget=Budget(tokens=10))
    assert (result.answer, result.stop_reason, result.usage.completion_tokens) == ("6", "budget", 10)


async def test_max_tokens_limits_what_is_added_to_a_candidate():
    start = Candidate(prompt=Prompt("Q?"), text="So ", tokens=50)
    result = await run(Dynasor(chunk_tokens=4), thinker("5}", "6}"), prompt=start, sampling=Sampling(max_tokens=10))
    assert (result.text, result.answer, result.candidate.finish_reason) == ("So " + words(10), None, "length")


async def test_a_stop_string_may_span_two_chunks():
    worker = ScriptedWorker(lambda task: "?" if is_probe(task) else "Q: more" if task.prefix else "It is 4 END Q:")
    result = await run(Dynasor(chunk_tokens=4), worker, sampling=Sampling(stop="END Q: m"))
    assert (result.text, result.candidate.finish_reason) == ("It is 4 END Q: m", "stop")


async def test_in_a_vote():
    worker = ScriptedWorker(lambda task: ["3}", "8}", "8.0}"][task.path[0]] if is_probe(task) else words(9))
    result = await run(MajorityVote(Dynasor(window=2, chunk_tokens=4), n=3), worker)
    assert (result.answer, [each.answer for each in result.candidates]) == ("8", ["3", "8", "8.0"])


@pytest.mark.parametrize("options", [{"window": 0}, {"chunk_tokens": 1.5}, {"end_of_thinking": ""}])
def test_arguments_are_checked(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Dynasor(**options)
