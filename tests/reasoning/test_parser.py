import random
from itertools import groupby

import pytest

from scaffolding import Candidate, Sampling
from scaffolding.answers import extract
from scaffolding.reasoning.formats import FORMATS, HARMONY, TAGS, THINK, format_in, opener_at_end
from scaffolding.reasoning.parser import ReasoningParser, parse_turn
from scaffolding.types.stop_strings import StopMatcher

GUESS, FINAL = "Perhaps \\boxed{17}. No.", "The answer is 19."
each_format = pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.opener)


@each_format
@pytest.mark.parametrize("by_template", [False, True])
def test_each_format_is_split_whoever_opens_it(form, by_template):
    opener, written = (form.opener, "") if by_template else ("", form.opener)
    turn = Candidate(prompt="Q?", text=f"{written}\n{GUESS}\n", thought_opener=opener)
    assert (turn.thought, turn.final_text, turn.thought_closed) == (GUESS, "", False)
    turn = turn.append(f"{form.ending}\n\n{FINAL}")
    assert (turn.thought, turn.final_text, turn.thought_closed) == (GUESS, FINAL, True)
    assert extract(turn.reply("Sure?").messages[1].content) == "19"


@pytest.mark.parametrize(
    ("text", "thought", "final"),
    [
        ("  No tags: a < b [1].\n", None, "  No tags: a < b [1].\n"),
        ("<think>\n\n</think>\n\n4", "", "4"),
        ("\n<THINK>a</Think>b", "a", "b"),
        ("a\n</think>\nb", "a", "b"),
        ("maybe 3 </think> it is 4", "maybe 3", "it is 4"),
        ('It says "4"</think>```python\nx\n```', 'It says "4"', "```python\nx\n```"),
        ("<think>a</think>b\n</think>\nc", "a\n\nb", "c"),
        ("<think>a</think>b\n</think>", "a", "b\n"),
        ("<think>a</think>b\n<think>c</think>d", "a\n\nc", "b\n\nd"),
        ("Let me see. <think> a </think> b", "a", "Let me see. \nb"),
        ("<think>a <reasoning>b</reasoning> c</think>d", "a <reasoning>b</reasoning> c", "d"),
        ("<|channel|>final<|message|>4<|return|>", None, "4"),
        ("<|channel|>analysis<|message|>a<|end|><|channel|>final <|constrain|>json<|message|>{}", "a", "{}"),
        ("<|channel|>analysis a <|channel|>final b", "a", "b"),
        ("analysisPerhaps 31.assistantfinalIt is 34.", "Perhaps 31.", "It is 34."),
        ("analysisPerhaps 31.", "Perhaps 31.", ""),
        ("analysis shows 31.", None, "analysis shows 31."),
        (" to=self<|message|>a<|eom|><|start|>assistant to=user<|message|>b", "a", "b"),
        ("<|START_THINKING|>a<|END_THINKING|><|START_RESPONSE|>b<|END_RESPONSE|>", "a", "b"),
    ],
)
def test_turns_as_models_write_them(text, thought, final):
    assert parse_turn(text)[:2] == (thought, final)


@pytest.mark.parametrize(
    "text",
    [
        "Models open their reasoning with <think>.\nAnswer: a tag",
        "They start with <think>\nAnswer: a tag",
        "Wrap it in <think> and </think> tags.",
        "Write `<think>...</think>` or '[THINK]'.",
        "It ends at `</think>`, always.",
        "Like this:\n```\n<think>\nhm\n</think>\n```\nDone.",
        '{"html": "a. <think>b</think>c", "end": "<|end|>"}',
        '["</think>x"]',
        "Keep them in a `List<Thought>`, and look up scores[think].",
    ],
)
@pytest.mark.parametrize("before", ["", "<think>hm</think>\n"])
def test_a_tag_that_is_only_mentioned_is_text(before, text):
    assert parse_turn(before + text) == ("hm" if before else None, text, None)


@pytest.mark.parametrize(
    "mention",
    [
        "within <think> </think> tags",
        "as <think>...</think> does",
        "in <think> and </think>",
        "i.e., <think> reasoning process here </think>",
        "with `</think>`",
        'with "</think>"',
    ],
)
def test_a_thought_that_mentions_its_closer_goes_on(mention):
    thought = f"I must end {mention}. {GUESS}"
    assert parse_turn(f"<think>{thought}") == (thought, "", THINK)
    assert parse_turn(f"{thought}</think>{FINAL}", "<think>") == (thought, FINAL, None)
    assert parts_of(thought, "<think>") == [("thought", thought)]


@pytest.mark.parametrize("thought", ["Run `x`", 'Say "4"', "```\nx\n```", "The tag is <think>, I think."])
def test_a_thought_may_end_in_code_quotes_or_talk_of_tags(thought):
    assert parse_turn(f"<think>{thought}</think>4") == (thought, "4", None)


@pytest.mark.parametrize(
    ("before", "opener"), [("<think>hm</think>", ""), ("hm</think>", "<think>"), ("hm</think>", "")]
)
def test_after_a_models_own_thought_the_tags_that_a_prompt_asks_for_are_its_reply(before, opener):
    reply = "<reasoning>\nTwo and two.\n</reasoning>\n<answer>4</answer>"
    assert parse_turn(before + reply, opener) == ("hm", reply, None)


def test_a_repeated_opener_is_one():
    assert parse_turn("\n<think>\na</think>b", "<think>") == ("a", "b", None)


@pytest.mark.parametrize(
    ("kind", "text", "answer"),
    [
        ("math", "analysisPerhaps \\boxed{31}. No, recount.assistantfinalThe total is 34.", "34"),
        ("math", "<|channel>thought\nTry \\boxed{20}. No.<channel|>The answer is 22.", "22"),
        ("math", "◁think▷\\boxed{1}◁/think▷It is 2", "2"),
        ("text", "Models open their reasoning with <think>.\nAnswer: a tag", "a tag"),
        ("math", "<think>5?</think><output>The answer is 4</output>", "4"),
        ("choice", "[THINK]The answer is A.", None),
        ("json", '[THINK]{"a": 1}[/THINK]{"a": "</think>"}', '{"a":"</think>"}'),
    ],
)
def test_answers_come_from_the_final_text(kind, text, answer):
    assert extract(text, kind) == answer


def test_prompts_and_templates_show_their_format():
    assert [opener_at_end(end) for end in ("a<think>\n", "<think></think>", "<|channel>thought\n", "")] == [
        "<think>",
        "",
        "<|channel>thought",
        "",
    ]
    templates = "split('</think>')", "<|channel|>{{ name }}", "<|user|>{{ text }}<|end|>"
    assert list(map(format_in, templates)) == [THINK, HARMONY, None]


PIECES = [*sorted(TAGS), *["<think>", "</think>", " ", "\n", "a", "b.", "`", '"', "<", "[", "to", "{"] * 6]


def chunks(rng, text):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 4, len(text)])))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def parts_of(pieces, opener):
    parser = ReasoningParser(opener)
    parts = [part for piece in pieces for part in parser.push(piece)] + parser.flush()
    return [(kind, "".join(part.text for part in run)) for kind, run in groupby(parts, lambda part: part.kind)]


def test_any_chunking_gives_the_same_parts_and_loses_nothing():
    rng = random.Random(1)
    for _ in range(3000):
        text, opener = "".join(rng.choices(PIECES, k=rng.randint(1, 10))), rng.choice(["", "", "<think>"])
        whole = parts_of([text], opener)
        assert "".join(part for _, part in whole) == text
        assert parts_of(chunks(rng, text), opener) == whole, text


@pytest.mark.parametrize(
    ("options", "text", "opener", "kept"),
    [
        ({"stop": "\n"}, "<think>\na\n</think>\n\nb\nc", "", "<think>\na\n</think>\n\nb\n"),
        ({"stop": "Q:"}, "Q: a</think>b Q: c", "<think>", "Q: a</think>b Q:"),
        ({"stop": "Q:"}, "[THINK]Q: never closed", "", None),
        ({"stop": "\n"}, "\nplain", "", "\n"),
        ({"stop": "a <"}, "a <b", "", "a <"),
        ({"stop": "think"}, "<think>a</think>I think so", "", "<think>a</think>I think"),
        ({"stop": "</think>"}, "<think>a</think>b", "", "<think>a</think>"),
        ({"stop": ["x", "\n\n"], "stop_in_thought": "\n\n"}, "<think>x\n\ny", "", "<think>x\n\n"),
    ],
)
def test_stop_strings_skip_the_thought_in_any_chunking(options, text, opener, kept):
    rng = random.Random(2)
    for _ in range(30):
        matcher, written, stopped = StopMatcher(Sampling(**options), opener=opener), "", None
        for piece in chunks(rng, text):
            if (end := matcher.push(piece)) is not None:
                stopped = written + piece[:end]
                break
            written += piece
        assert stopped == kept


def test_a_matcher_reads_the_prefix_and_waits_for_an_expected_thought():
    sampling = Sampling(stop="\n")
    assert StopMatcher(sampling, "<think>a").push("\nb</th") is None
    assert StopMatcher(sampling, "<think>a</th").push("ink>\nb\nc") == 7
    assert StopMatcher(sampling, thinks=True).push("\n<think>a\n") is None
