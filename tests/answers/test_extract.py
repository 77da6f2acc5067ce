import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scaffolding.answers import equivalent, extract
from scaffolding.answers.kinds import extract_answer, resolve_kind
from scaffolding.errors import ConfigError

BOXES = [
    (r"So $\boxed{\frac{a}{b^{2}}}$, checked against 9.", r"\frac{a}{b^{2}}"),
    (r"\boxed{1}, no: \boxed{2}. The answer is 3.", "2"),
    (r"\boxed{5} goes in \boxed{} or \boxed{\text{}} or \boxed{...}", "5"),
    (r"\boxed{5}, or rather \boxed{6", "5"),
    (r"The answer is 5. So \boxed{6", "5"),
    (r"2 + 4 = 6, so \boxed{6", None),
    (r"\boxed{\boxed{8}}", "8"),
    (r"\boxed {\left\{ 1 \right.}", r"\left\{ 1 \right."),
    (r"$\boxed 19$", "19"),
    (r"\boxed 19", "19"),
    (r"\boxed{\$1,\!200}", "1200"),
    (r"\boxed{64\text{ square units}}", "64"),
    (r"\boxed{9.8\,\mathrm{m/s^2}}", "9.8"),
    (r"\boxed{3 \cdot 4 = 12}", "12"),
    (r"\boxed{y = 2x + 1}", "y = 2x + 1"),
    (r"\boxed{x = 1, y = 2}", "x = 1, y = 2"),
    (r"\boxed{2x = 3y = 6z}", "2x = 3y = 6z"),
    (r"\boxed{\text{Maria}}", r"\text{Maria}"),
]
MARKERS = [
    ("The answer is: 10 - 3 + 6 = 13", "13"),
    ("The answer is 10 - 3 + 6 = 13 apples, up from 10.", "13"),
    ("The answer is 5 pens + 3 pens = 8 pens.", "8"),
    ("The answer is 3 x 4 = 12.", "12"),
    ("The answer is x = 3 + 4 = 7.", "7"),
    ("The answer is 13 (10 + 3).", "13"),
    ("The answer is 13 since 10 + 4 = 14 is one too many.", "13"),
    ("The answer is 13 - that took 2 steps.", "13"),
    ("The answer is 13! We used 2 steps.", "13"),
    ("The answer is $5 for 2 pens and $6 for 3.", "5"),
    ("The answer is $20, $5 more than before.", "20"),
    ("The answer is -$4.50.", "-4.50"),
    ("The answer is USD 40. It took 2 days.", "40"),
    ("The answer is approximately 3.14. It took 2 steps.", "3.14"),
    ("The answer is 3 million people.", "3 million"),
    ("The answer is 25 percent of 80.", "25 percent"),
    ("The answer is 1.5e-3.", "1.5e-3"),
    ("The answer is −3.", "-3"),
    ("The answer is 12cm.", "12"),
    ("The answer is 12 m.", "12"),
    ("The answer is 4:30 p.m. on day 2", "4:30 p.m."),
    ("The answer is 2 and 3.", "2 and 3"),
    ("The answer is 7 ✅", "7"),
    ("The answer is seven.", "7"),
    ("The answer is $abc + 1$.", "abc + 1"),
    (r"The answer is $x^2 + 1$, for 3 reasons.", "x^2 + 1"),
    (r"The answer is $[0, \infty)$.", r"[0, \infty)"),
    (r"The answer is $\infty$.", r"\infty"),
    ("The answer is:\n\\[\n\\frac{3}{4}\n\\]\nDone in 2 steps.", r"\frac{3}{4}"),
    ("The answer to the question is **21** apples in 3 bags.", "21"),
    ("**Answer**: `21`\n\nIt took 3 steps.", "21"),
    ("**Final Answer**\n\n21\n\nIt took 3 steps.", "21"),
    ("__Answer:__ _21_", "21"),
    ("Answer: Tom has 13 apples.\n\nCheck: 13 - 6 = 7", "13"),
    ("A: Tom had 10. He lost 3.\nNow he has 7.", "7"),
    ("Answer: 1. Start with 10.\n2. Take 3 away to get 7.", "7"),
    ("#### 1. Add\n2 + 2 = 4\n#### Case 2\nThat makes 9.", "9"),
    ("#### 72\nThat took 3 steps.", "72"),
    ("<answer>\n8\n</answer> of 9", "8"),
    ("The answer is 4. I hope the answer is right.", "4"),
    ("答案是36个，共2步。", "36"),
    ("Answer - 12. It took 3 steps.", "12"),
    ("The answer is $18$ and $x = 3$ is not.", "18"),
    ("The answer is unclear.", None),
]
UNMARKED = [
    ("So, Tom has 13 apples now.", "13"),
    ("She pays $1,250.75 in all.", "1250.75"),
    ("It fell to -4 degrees.", "-4"),
    ("See pages 10-12", "12"),
    ("The area is 36 cm^2.", "36"),
    ("The area is 36 cm$^2$.", "36"),
    ("The chance is 3/4.", "3/4"),
    ("It is 2^10 in all.", "2^10"),
    ("That is 40% of them.", "40%"),
    (r"So the side is $2\sqrt{3}$ long.", r"2\sqrt{3}"),
    (r"Hence \(x = \frac{1}{2}\).", r"\frac{1}{2}"),
    ("It cost $5 at first and $7 later.", "7"),
    ("That leaves 9.\nStep 4: Done.", "9"),
    ("He has 3 + 4 *", None),
    ("I do not know.", None),
    (r"\frac{1}{2}", r"\frac{1}{2}"),
    ("(3, 4)", "(3, 4)"),
    (r"$(-\infty, 2] \cup (5, \infty)$", r"(-\infty, 2] \cup (5, \infty)"),
    (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}"),
    ("p - q", "p - q"),
    ("even", "even"),
    ("2ab", "2ab"),
    ("2 (x + 1)", "2 (x + 1)"),
    ("π", "π"),
]
REASONING = [
    (r"<think>\boxed{1}</think>It is 2.", "2"),
    (r"\boxed{1}</think>It is 2.", "2"),
    (r"It is 2.<think>or \boxed{1}", "2"),
    (r"<think>\boxed{1}</think>", None),
    ("The answer is 2<|eot_id|>7", "2"),
]


@pytest.mark.parametrize(("text", "answer"), BOXES + MARKERS + UNMARKED + REASONING)
def test_math(text, answer):
    assert extract(text) == answer


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (r"\boxed{\text{(B)}}", "B"),
        ("Answer: b", "B"),
        ("The correct answer is option D, not A.", "D"),
        ("The answer is A because B fails.", "A"),
        ("The answer is **C) Paris**.", "C"),
        ("The answer is Paris (C).", "C"),
        ("Answer: I think it is (B).", "B"),
        ("A: B cells\nB: T cells\n\nOption B is correct.", "B"),
        ("(A) fails, so the correct option is (D).", "D"),
        ("B. Paris", "B"),
        ("(b)", "B"),
        ("Answer: A square has four sides.", None),
        ("The answer is B or C.", None),
        ("The answer is not (B).", None),
        ("The answer is Berlin.", None),
        ("It comes to 42.", None),
    ],
)
def test_choice(text, answer):
    assert extract(text, "choice") == answer


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("  Buenos Aires\n", "Buenos Aires"),
        ("Answer: **Buenos Aires**. It lies on a river.", "Buenos Aires"),
        ("The answer is yes, because it was flipped twice.", "yes"),
        ("The answer is 'abc', of course.", "abc"),
        ("The answer is St. Louis.", "St. Louis"),
        ("The answer is John F. Kennedy.", "John F. Kennedy"),
        ("The answer is 7:15 a.m.", "7:15 a.m."),
        (r"\boxed{\text{New\ York}}", "New York"),
        ("<think>Lima?</think>Quito", "Quito"),
        ("<think>Lima?", None),
        ("So the answer is", None),
        ("<answer></answer>", None),
    ],
)
def test_text(text, answer):
    assert extract(text, "text") == answer


@pytest.mark.parametrize(
    ("kind", "text", "answer"),
    [
        ("math", r"So \boxed{12}. To check, 3 * 4", "12"),
        ("math", "The answer is 12. To check, 3 * 4", "12"),
        ("math", "#### 12\n", "12"),
        ("math", "The answer is 12, because 3 * 4", "12"),
        ("math", "The answer is **12**", "12"),
        ("math", r"The answer is $\frac{1}{2}$", r"\frac{1}{2}"),
        ("math", "The answer is 12", None),
        ("math", "The answer is 12.", None),
        ("math", "The answer is 12 mil", None),
        ("math", "The answer is 12 pens + 3", None),
        ("math", "The answer is 12 and ", None),
        ("math", r"So \boxed 1", None),
        ("math", "Tom has 12 apples. Then", None),
        ("math", "Answer: Tom has 12 apples.", None),
        ("math", "12", None),
        ("choice", "The answer is (B)", "B"),
        ("choice", "The answer is B. Option", "B"),
        ("choice", "The answer is B", None),
        ("text", "The answer is New York. It", "New York"),
        ("text", "The answer is New", None),
        ("text", "New York", None),
    ],
)
def test_a_cut_off_sample_counts_only_if_its_answer_was_complete(kind, text, answer):
    assert extract_answer(resolve_kind(kind), text, cut_off=True) == answer


@pytest.mark.parametrize(
    "unit",
    [
        "\\boxed{",
        "\\boxed{}",
        "\\boxed ",
        "{",
        "answer is ",
        "#",
        "<think>",
        "</think>",
        "1,",
        "9",
        "$",
        "\\(",
        " ",
        "*",
    ],
)
@pytest.mark.parametrize("kind", ["math", "choice", "text"])
def test_a_sample_stuck_in_a_loop_keeps_its_answer(kind, unit):
    loop = unit * (300_000 // len(unit))
    assert extract(loop + "</think>\\boxed{B}", kind) == "B"


@pytest.mark.parametrize("unit", ["1,", "1,000", "x9", "$", "\\(", "{", " ", "*", "#", "A:\n", "answer "])
def test_the_last_number_is_found_after_a_long_loop(unit):
    assert extract(unit * (300_000 // len(unit)) + "\nThat leaves 7.") == "7"


FRAGMENTS = st.sampled_from(
    [*"{}$*()\n .,-/=^%1907xA²٣", r"\boxed", r"\frac", r"\text{", "answer is ", "####", "<think>", "</think>", " cm"]
)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(FRAGMENTS).map("".join) | st.text(), st.sampled_from(["math", "choice", "text"]), st.booleans())
def test_any_text_gives_none_or_an_answer_that_equals_itself(text, kind, cut_off):
    answer = extract_answer(resolve_kind(kind), text, cut_off=cut_off)
    assert answer is None or (answer.strip() and equivalent(answer, answer, kind))


class LastWord:
    def extract(self, text):
        return text.split()[-1]

    def equivalent(self, a, b):
        return len(a) == len(b)


def test_a_users_kind_is_simply_asked():
    assert extract("one two", LastWord()) == "two"
    assert extract_answer(resolve_kind(LastWord()), "one tw", cut_off=True) == "tw"
    assert equivalent("one", "two", LastWord())
    assert not equivalent("one", "three", LastWord())


def test_a_users_kind_must_extract_a_string():
    class Length(LastWord):
        def extract(self, text):
            return len(text)

    with pytest.raises(ConfigError, match=r"Length\.extract must return a string or None, not int"):
        extract_answer(Length(), "abc", cut_off=False)


@pytest.mark.parametrize("kind", ["maths", None, 3, object(), LastWord])
def test_an_unknown_kind_names_the_choices(kind):
    with pytest.raises(ConfigError, match='"math", "choice", "text"'):
        extract("1", kind)


def test_answers_must_be_strings():
    with pytest.raises(ConfigError, match="`text` must be a string, not bytes"):
        extract(b"1")
    with pytest.raises(ConfigError, match="`b` must be a string, not int"):
        equivalent("1", 1)


def test_the_heavy_libraries_stay_out_of_the_process():
    script = (
        "import sys; from scaffolding.answers import equivalent, grouping;"
        "from scaffolding.answers.math import symbolic;"
        "print(symbolic.submit('2x', 'x+x').result(), {'sympy', 'math_verify', 'numpy', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "True set()"
