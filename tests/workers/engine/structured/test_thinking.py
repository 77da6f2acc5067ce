"""A grammar holds only after the thought. The models recite a fixed text, and are lost once a grammar diverts them."""

import asyncio
import re

import pytest

from scaffolding import Candidate, ConfigError, Prompt, PromptError, Sampling, Scaffold
from scaffolding.controllers import BeamSearch, MajorityVote, Sample
from scaffolding.reasoning.formats import HARMONY
from scaffolding.workers.engine.structured.matcher import GrammarMatcher
from scaffolding.workers.engine.structured.request import StructuredRequest

from tests.support import need_module
from tests.support.models import admit_greedily, assert_idle, save_random, set_overlap, small_config
from tests.support.reciter import byte_tokenizer, save_reciter
from tests.support.templates import OPENS_THOUGHT, PLAIN, SWITCHED, real_template

need_module("llguidance")

THOUGHT, ANSWER = 'Is it {"n": 17}? 1 > 2, no.', '{"n": 19}'
SCHEMA = {"type": "object", "properties": {"n": {"enum": [17, 19]}}, "required": ["n"]}
TAGS = "<think>", "</think>"
WHOLE = f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}"
OPENED = WHOLE.removeprefix("<think>\n")
MODELS = {
    "opened, plain tags": (OPENS_THOUGHT, OPENED, {}),
    "opened, special tags": (OPENS_THOUGHT, OPENED, {"special": TAGS}),
    "plain tags": (SWITCHED, WHOLE, {}),
    "added tags": (SWITCHED, WHOLE, {"added": TAGS}),
    "special tags": (SWITCHED, " \n" + WHOLE, {"special": TAGS}),
    "kimi": (PLAIN + "{# ◁think▷ #}", f"◁think▷{THOUGHT}◁/think▷{ANSWER}", {}),
    "mistral": (PLAIN, f"[THINK]{THOUGHT}[/THINK]{ANSWER}", {}),
    "gemma": (PLAIN, f"<|channel>thought\n{THOUGHT}<channel|>{ANSWER}", {}),
    "gpt-oss": (PLAIN, f"{HARMONY.opener}{THOUGHT}{HARMONY.ending}{ANSWER}", {"eos": "<|return|>"}),
}


@pytest.fixture
def reciting(make_worker, tmp_path):
    def make(template, text, tokens):
        return Scaffold(make_worker(save_reciter(tmp_path, text, template=template, **tokens)), reward=lambda _: 0)

    return make


async def sample(scaffold, start="Why?", controller=None, **options):
    result = await scaffold.run(controller or Sample(), start, sampling=Sampling(**options), seed=0, kind="text")
    assert not result.errors
    return result.candidates[0]


@pytest.mark.parametrize("name", MODELS)
async def test_only_the_final_text_is_constrained(name, reciting, overlap):
    text = MODELS[name][1]
    async with reciting(*MODELS[name]) as scaffold:
        turn = await sample(scaffold, json_schema=SCHEMA)
        assert (turn.text, turn.thought, turn.final_text, turn.finish_reason) == (text, THOUGHT, ANSWER, "end")
        turn = await sample(scaffold, regex="[a-c ]{3}")
        assert turn.thought == THOUGHT and re.fullmatch("[a-c ]{3}", turn.final_text)


@pytest.mark.parametrize("name", ["opened, special tags", "plain tags", "kimi", "gpt-oss"])
async def test_a_turn_is_continued_wherever_it_is_cut(name, reciting):
    async with reciting(*MODELS[name]) as scaffold:
        whole = await sample(scaffold, json_schema=SCHEMA)

        async def in_two(cut):
            head = await sample(scaffold, json_schema=SCHEMA, max_tokens=cut)
            from_text = head.model_copy(update={"token_ids": None})
            return [(await sample(scaffold, each, json_schema=SCHEMA)).text for each in (head, from_text)]

        texts = await asyncio.gather(*map(in_two, range(1, whole.tokens)))
        assert {text for pair in texts for text in pair} == {whole.text}
        assert (await sample(scaffold, controller=BeamSearch(n=2, step="\n"), json_schema=SCHEMA)).text == whole.text
        with pytest.raises(PromptError, match="does not fit json_schema"):
            await sample(scaffold, whole.append("!"), json_schema=SCHEMA)


@pytest.mark.parametrize("name", ["opened, plain tags", "added tags", "gpt-oss"])
@pytest.mark.parametrize("rest", ["", "</thi"])
async def test_a_model_that_would_end_inside_its_thought_closes_it_instead(name, rest, reciting, overlap):
    template, text, tokens = MODELS[name]
    text = text.partition(THOUGHT)[0] + THOUGHT + rest
    tokens = tokens | {"special": re.findall(r"<\|\w+\|>", HARMONY.ending)} if name == "gpt-oss" else tokens
    async with reciting(template, text, tokens) as scaffold:
        assert not (await sample(scaffold)).thought_closed
        turn = await sample(scaffold, regex="yes")
        assert (turn.final_text, turn.finish_reason) == ("yes", "end") and turn.text.startswith(text)
        assert turn.thought == THOUGHT + (rest if name != "opened, plain tags" else "")


@pytest.mark.parametrize("regex", ["So 19", "19"])
async def test_a_token_that_runs_past_the_closer_must_fit(regex, reciting, overlap):
    async with reciting(OPENS_THOUGHT, f"{THOUGHT}</think>So 19", {"added": [">So"]}) as scaffold:
        turn = await sample(scaffold, regex=regex)
        assert (turn.thought, turn.final_text) == (THOUGHT, regex)
        head = await sample(scaffold, regex=regex, stop="</think>")
        assert (await sample(scaffold, head, regex=regex)).final_text == regex


async def test_a_turn_without_a_thought_is_constrained_from_its_first_token(reciting):
    async with reciting(SWITCHED, ANSWER, {"added": TAGS}) as scaffold:
        assert (await sample(scaffold, json_schema=SCHEMA)).text == ANSWER
    async with reciting(SWITCHED, WHOLE, {"added": TAGS}) as scaffold:
        assert (await sample(scaffold, regex="yes", thinking=False)).text == "yes"
        assert (await sample(scaffold, regex=" yes")).text == " yes"
        with pytest.raises(ConfigError, match="leading whitespace"):
            await sample(scaffold, Candidate(prompt=Prompt("Why?")).append("<think>"), regex=" yes")
    async with reciting(PLAIN, WHOLE, {}) as scaffold:  # Nothing shows that this model thinks.
        assert (await sample(scaffold, regex="yes")).text == "yes"
        spelled = {"regex": "<think>a{5}</think>b"}
        head = await sample(scaffold, max_tokens=9, **spelled)
        assert (await sample(scaffold, head, **spelled)).text == "<think>aaaaa</think>b"


async def test_gpt_oss_may_answer_without_analysis(reciting):
    text = f"<|channel|>final<|message|>{ANSWER}"
    async with reciting(real_template("gptoss"), text, {"eos": "<|return|>"}) as scaffold:
        head = await sample(scaffold, json_schema=SCHEMA, max_tokens=9)
        turn = await sample(scaffold, head, json_schema=SCHEMA)
        assert (turn.text, turn.final_text) == (text, ANSWER)


async def test_a_thought_needs_no_masks(reciting, monkeypatch, overlap):
    masks, original = [], GrammarMatcher.token_bitmask
    monkeypatch.setattr(GrammarMatcher, "token_bitmask", lambda *a, **k: masks.append(1) or original(*a, **k))
    thought = " ".join(map(str, range(100)))
    async with reciting(SWITCHED, f"<think>{thought}</think>{ANSWER}", {"added": TAGS}) as scaffold:
        assert (await sample(scaffold, json_schema=SCHEMA)).thought == thought
    assert len(ANSWER) < len(masks) <= len(ANSWER) + 4


@pytest.mark.parametrize("thought", ["", "<think>hm</think>"])
async def test_the_host_looks_only_at_the_ends_of_a_final_text(thought, reciting, monkeypatch, overlap):
    seen, accept = [], StructuredRequest.accept
    monkeypatch.setattr(StructuredRequest, "accept", lambda *a: seen.append(a[1]) or accept(*a))
    async with reciting(SWITCHED, thought + ANSWER, {"added": TAGS}) as scaffold:
        turn = await sample(scaffold, json_schema=SCHEMA)
    assert turn.final_text == ANSWER
    assert seen[-1] == turn.token_ids[-1] and not set(seen) & set(turn.token_ids[-len(ANSWER) : -1])


@pytest.mark.parametrize("runner", ["reference", "cpu"], indirect=True)
async def test_overlap_preemption_and_drafts_change_no_thinking_sample(runner, make_worker, tmp_path, monkeypatch):
    tokenizer = byte_tokenizer(OPENS_THOUGHT, added=TAGS)
    save_random(tmp_path, small_config(eos_token_id=tokenizer.eos_token_id))
    tokenizer.save_pretrained(tmp_path)

    async def turns(**options):
        async with make_worker(tmp_path, **options) as worker, Scaffold(worker) as scaffold:
            sampling = Sampling(regex="[a-f]{9}", temperature=3, max_tokens=150, presence_penalty=2, logprobs=True)
            result = await scaffold.run(MajorityVote(n=12), "Why?", sampling=sampling, seed=0, kind="text")
            assert_idle(worker)
            return result.candidates, worker.engine.scheduler.stats.preemptions

    expected, _ = await turns()
    assert sum(bool(re.fullmatch("[a-f]{9}", turn.final_text)) for turn in expected) >= 4
    admit_greedily(monkeypatch)
    for overlapped, cache_tokens in (True, 4096), (False, 400), (True, 400):
        set_overlap(monkeypatch, overlapped)
        candidates, preemptions = await turns(cache_tokens=cache_tokens)
        assert [turn.token_ids for turn in candidates] == [turn.token_ids for turn in expected]
        assert bool(preemptions) == (cache_tokens == 400)
    candidates, _ = await turns(speculation="on", max_batch=64)
    assert [turn.token_ids for turn in candidates] == [turn.token_ids for turn in expected]


@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
async def test_every_runner_decodes_a_position_again(runner, reciting, monkeypatch):
    set_overlap(monkeypatch, True)
    async with reciting("{{ messages[0].content }}{# <think> #}", "<think>ab", {"added": TAGS}) as scaffold:
        assert re.fullmatch(r"<think>ab</think>\s*1", (await sample(scaffold, regex="1")).text)
