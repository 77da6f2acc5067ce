"""Answers as models write them. The cases are model-written and model-labelled."""

import pytest

from scaffolding.answers import equivalent, extract
from scaffolding.answers.kinds import extract_answer, resolve_kind

CHOICES = {
    "aside": [
        ("D is correct. You should never pick B here.", "D"),
        ("I choose C. Many students choose A by mistake.", "C"),
        ("The correct option is A. It is tempting to select D.", "A"),
        ("B is the best. Some might think C is correct.", "B"),
        ("Option D is right, so don't go with option A.", "D"),
        ("I would pick C. If you pick B, the units fail.", "C"),
        ("The answer is C. A common wrong answer is D.", "C"),
        ("The answer is A. If the gas were ideal, the answer would be B.", "A"),
        ("C is right. B is the best distractor.", "C"),
        ("Option D is correct. Option B is correct only for ideal gases.", "D"),
        ("Do not select D.", None),
        ("I don't think A is correct.", None),
        ("A is not it, so I choose B.", "B"),
        ("I choose A. No, wait. I choose D.", "D"),
        ("If we add them we get 12, so the correct option is B.", "B"),
    ],
    "option_text": [
        ("The answer is C. elegans (option A).", "A"),
        ("Answer: B cells (D)", "D"),
        ("Answer: B. F. Skinner (choice C)", "C"),
        ("The answer is D major, which is option B.", "B"),
        ("Answer: **H. pylori** (A)", "A"),
        (r"\boxed{\text{A. thaliana (C)}}", "C"),
        ("Answer: C. difficile", None),
        ("Answer: G. lamblia (B)", "B"),
        ("Answer: A. Hydrogen (H)", "A"),
        ("Answer: B. copper", "B"),
        ("Answer: B. Paris (not option A)", "B"),
        ("Answer: D. Both (A) and (B)", "D"),
        ("Answer: C. P(A)", "C"),
        ("Answer: B) Vitamin (C)", "B"),
        ("The answer is B. The runner-up is option C.", "B"),
        ("H. pylori causes ulcers, so option D.", "D"),
    ],
    "letter_first": [
        ("B) Mercury\n\nVenus is hotter but not closer.", "B"),
        ("**D. 42**\n\nOption A forgets the carry, and option C is wrong.", "D"),
        ("(A) Nitrogen. Oxygen is not the most common gas.", "A"),
        ("C\n\nThe others are not metals.", "C"),
        ("B, because (A) is not prime.", "B"),
        ("D - Lima\nQuito is not in Peru.", "D"),
        ("C. Gold\n\nWhy not the others:\nA. Iron rusts.\nB. Tin is dull.", "C"),
        ("A. Gold\n\nExplanation:\nB. Tin is dull.\nC. Iron rusts.", "A"),
        ("B. Tin\n\n" + "It does not rust. " * 90, "B"),
        ("A. Iron rusts.\nB. Tin is dull.\nC. Gold is soft.", None),
        ("(A) is wrong, and I cannot tell the rest apart.", None),
        ("b) oxygen\nIt is not inert.", "B"),
        ("### Option C: Jupiter\n\nSaturn is not as massive.", "C"),
        ("A. 14\n\nThe sum is not 12 (option B).", "A"),
        ("A metal is not always hard.", None),
        ("B. Tin\n\nOn reflection, D is correct.", "D"),
    ],
    "languages": [
        ("A passt nicht. Die richtige Antwort ist C.", "C"),
        ("Le fer rouille.\nRéponse : D", "D"),
        ("La respuesta correcta es la B.", "B"),
        ("**Resposta:** A", "A"),
        ("La risposta è C.", "C"),
        ("Правильный ответ: B", "B"),
        ("答えはDです。", "D"),
        ("정답은 C입니다.", "C"),
        ("所以答案是（B）。", "B"),
        ("故选C。", "C"),
        ("उत्तर: A", "A"),
        ("Antwort: A oder B", None),
    ],
}
MATH = {
    "continental": [
        ("Il reste 3,25 litres.", "3.25"),
        ("Das macht 1.234,56 € im Jahr.", "1234.56"),
        ("Le total est de 12 500,75 euros.", "12500.75"),
        ("Es sind 2.500.000 Einwohner.", "2500000"),
        ("Er spart 1.200 Euro.", "1200"),
        ("Sie fällt auf -0,125 ab.", "-0.125"),
        ("Das sind 12,5 % mehr.", "12.5 %"),
        ("Antwort: 4,5 kg in 3 Tüten", "4.5"),
        ("The answer is 9,99 €.", "9.99"),
        (r"\boxed{2{,}75}", "2.75"),
        (r"\boxed{3,5 \text{ cm}}", "3.5"),
        (r"Also ist $x = 0{,}4$.", "0.4"),
        ("Antwort: 3 * 2,50 = 7,50 Euro", "7.50"),
        ("Antwort: 2,50 Euro * 3 = 7,50 Euro", "7.50"),
        ("The answer is 600 pens + 1,600 pens = 2,200 pens.", "2200"),
        ("Es kostet CHF 1'250.50.", "1250.50"),
        ("She pays 1,250 in all.", "1250"),
        ("It weighs 1.250 kg.", "1.250"),
        (r"\boxed{2,3}", "2,3"),
        ("The primes are 2,3,5", "5"),
        ("The answer is (1,5).", "(1,5)"),
    ],
    "several_boxes": [
        (r"So $x = \boxed{-1}$ or $x = \boxed{4}$.", "-1, 4"),
        (r"They are \(\boxed{1}\), \(\boxed{3}\), and \(\boxed{5}\).", "1, 3, 5"),
        ("\\[\n\\boxed{\\frac{1}{2}} \\quad \\text{and} \\quad \\boxed{3}\n\\]", r"\frac{1}{2}, 3"),
        (r"$x_1 = \boxed{6}$, $x_2 = \boxed{7}$", "6, 7"),
        (r"The sides are \boxed{3} cm and \boxed{8} cm.", "3, 8"),
        ("The roots:\n- $\\boxed{0}$\n- $\\boxed{5}$", "0, 5"),
        (r"I had \boxed{1}. Now it is \boxed{2} and \boxed{3}.", "2, 3"),
        (r"\boxed{2}, \boxed{2} and \boxed{7}", "2, 2, 7"),
        (r"\boxed{x < 1} or \boxed{x > 4}", "x < 1 or x > 4"),
        (r"It is \boxed{\frac{1}{4}} or \boxed{0.25}.", "0.25"),
        (r"It is \boxed{90} minutes or \boxed{1.5} hours.", "1.5"),
        (r"It is \boxed{4}, no, \boxed{6}.", "6"),
        (r"We get \boxed{4}, and so \boxed{6}.", "6"),
        ("\\boxed{4}\n\n\\boxed{6}", "6"),
        (r"The roots are \boxed{4} and \boxed{6", None),
    ],
    "languages": [
        ("Die Antwort lautet 18, nach 3 Schritten.", "18"),
        ("Ответ: 40 рублей за 2 дня", "40"),
        ("解答：3 + 4 = 7，再加2，得到9。", "9"),
        ("Es bleiben 5. Die Antwort ist", None),
    ],
}
TEXTS = {
    "initials": [
        ("The answer is T. S. Marlowe. He wrote it.", "T. S. Marlowe"),
        ("Answer: W.E.B. Dunmore", "W.E.B. Dunmore"),
        ("The answer is K. Okafor.", "K. Okafor"),
        ("The answer is S. aureus, because it clots plasma.", "S. aureus"),
        ("The answer is the U.S. Navy.", "the U.S. Navy"),
        ("The answer is George R. R. Ashby.", "George R. R. Ashby"),
        ("The answer is Acme Inc. of Ohio.", "Acme Inc. of Ohio"),
        ("The answer is Prof. Lindqvist.", "Prof. Lindqvist"),
        ("The answer is Hale v. Norton.", "Hale v. Norton"),
        ("The answer is Symphony No. 9.", "Symphony No. 9"),
        ("The answer is Vitamin C. It prevents scurvy.", "Vitamin C"),
        ("The answer is vitamin D. Sunlight makes it.", "vitamin D"),
        ("The answer is Washington, D.C. The rest are states.", "Washington, D.C"),
        ("The answer is B. Copper does not rust.", "B"),
        ("The answer is No. 3 of them fail.", "No"),
    ],
    "symbols": [
        ("So the answer is } } >", "} } >"),
        ("The stack holds { [, so the answer is ] }.", "] }"),
        ("**Answer:** } ]", "} ]"),
        ("Answer:\n> ) }", "> ) }"),
        ("The answer is :-)", ":-)"),
        ("The answer is *.", "*"),
        ("The answer is $", "$"),
        (r"\textbf{Answer: } Oslo", "Oslo"),
        (r"\textbf{Answer:} } )", "} )"),
        ("Answer:\n> Oslo", "Oslo"),
    ],
}
PAIRS = {
    "units": [
        ("8 kg", "8 g", False),
        (r"3 \text{ hours}", r"3\text{ minutes}", False),
        (r"4\,\mathrm{m}^2", r"4\,\mathrm{m}^3", False),
        ("60 km/h", "60 mph", False),
        ("20°C", "20 °F", False),
        (r"2\sqrt{3} \text{ cm}", r"\sqrt{12} \text{ ft}", False),
        ("$5", "€5", False),
        ("75 cents", r"\$75", False),
        (r"2^\circ", "2 radians", False),
        ("7 mW", "7 MW", False),
        ("5 米", "5 千米", False),
        ("1 m", "100 cm", False),
        ("8 kg", "8", True),
        ("8 kg", "8.0 kilograms", True),
        ("6 metres", "6 Meters", True),
        ("9 sq. ft.", r"9 \text{ ft}^2", True),
        ("9 square feet", "9 feet squared", True),
        ("60 miles per hour", "60 mph", True),
        ("3 m/s", r"3 \text{ m s}^{-1}", True),
        ("20 degrees Celsius", r"20^\circ\text{C}", True),
        ("20 degrees", "20°C", True),
        ("$12", "12 dollars", True),
        ("$12 per hour", "$12", True),
        ("3 kWh", "3 kilowatt-hours", True),
        ("4 apples", "4 fruits", True),
        ("4 square units", "4 cm^2", True),
        (r"2\sqrt{3} \text{ cm}", r"\sqrt{12} \text{ centimeters}", True),
    ],
    "repeats": [
        ("3, 3", "3", False),
        ("2, 2, 5", "2, 5, 5", False),
        (r"\frac{1}{2}, 0.5, 4", "0.5, 4", False),
        ("x = 1, x = 1, x = 6", "1, 6", False),
        ("(0,1), (0,1), (2,3)", "(0,1), (2,3)", False),
        ("[4, 4, 7]", "[4, 7]", False),
        ("4; 4; 7", "4; 7", False),
        (r"\pm 1, 1", "1, -1", False),
        ("2, 2 and 5", "5, 2, 2", True),
        (r"\sqrt{4}, 2, 5", "2, 5, 2", True),
        (r"\{3, 3, 8\}", r"\{8, 3\}", True),
        ("a = 1, b = 1", "b = 1, a = 1", True),
    ],
    "sets": [
        (r"\{t : t > 3\}", r"(3, \infty)", True),
        (r"\left\{ x \in \mathbb{R} \,\middle|\, -2 < x \leq 5 \right\}", "(-2, 5]", True),
        ("{x | x ≥ 0}", r"x \ge 0", True),
        (r"\{x \mid x < 0 \text{ or } x \ge 4\}", r"(-\infty, 0) \cup [4, \infty)", True),
        (r"\{x \mid x > 1 \text{ and } x < 3\}", "(1, 3)", True),
        (r"\{y \mid y \ne 2\}", r"\mathbb{R} \setminus \{2\}", True),
        (r"x \neq 2", r"(-\infty, 2) \cup (2, \infty)", True),
        (r"\{n \in \mathbb{Z} : 0 < n \le 3\}", r"\{1, 2, 3\}", True),
        (r"\{x : |x| < 2\}", r"\{y \mid -2 < y < 2\}", True),
        (r"\{\theta \mid 0 \le \theta < \pi\}", r"[0, \pi)", True),
        ("]0, 4]", "(0, 4]", True),
        ("[0; 4[", r"0 \le x < 4", True),
        ("all real numbers", r"(-\infty, \infty)", True),
        (r"\{x \mid 2 \le x < 7\}", "[2, 7]", False),
        (r"\{n \in \mathbb{Z} : 0 < n \le 3\}", "(0, 3]", False),
        (r"\{2x \mid 0 < x < 1\}", "(0, 1)", False),
        (r"\{x \mid x > 1\}", r"\{1\}", False),
        (r"x \ne 2", r"y \ne 2", False),
    ],
    "continental": [
        ("2,5", "2.5", True),
        ("2,5", "5, 2", True),
        ("1.000,5", "1,000.5", True),
        ("2, 5", "2.5", False),
        ("2,500", "2.5", False),
    ],
}


def cases(table, *prefix):
    return [
        pytest.param(*prefix, *row, id=f"{name}-{index}")
        for name, rows in table.items()
        for index, row in enumerate(rows)
    ]


@pytest.mark.parametrize(
    ("kind", "text", "answer"), cases(CHOICES, "choice") + cases(MATH, "math") + cases(TEXTS, "text")
)
def test_extraction(kind, text, answer):
    assert extract(text, kind) == answer


@pytest.mark.parametrize(("a", "b", "equal"), cases(PAIRS))
def test_equivalence(a, b, equal):
    assert (equivalent(a, b), equivalent(b, a)) == (equal, equal)


def test_boxes_that_name_several_options_are_no_choice():
    assert extract(r"It is \boxed{A} or \boxed{C}.", "choice") is None
    assert extract(r"It is \boxed{C}, \boxed{(C)}.", "choice") == "C"


@pytest.mark.parametrize(
    ("kind", "text"), [("text", "The answer is T. S."), ("text", "The answer is K. Oka"), ("math", "Antwort: 4,")]
)
def test_an_answer_that_was_cut_off_in_the_middle_does_not_count(kind, text):
    assert extract_answer(resolve_kind(kind), text, cut_off=True) is None
