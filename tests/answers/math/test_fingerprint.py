"""Fingerprints must never separate formulas that the exact comparison finds equal."""

import subprocess
import sys
from itertools import combinations
from pathlib import Path
from random import Random

import pytest

from scaffolding.answers import equivalent
from scaffolding.answers.grouping import group
from scaffolding.answers.kinds import resolve_kind
from scaffolding.answers.math import symbolic
from scaffolding.answers.math.normalize import canonical_form

from tests.answers.spellings import FAMILIES, spellings

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", FAMILIES)
def test_formulas_whose_fingerprints_do_not_meet_are_unequal(family):
    formulas = sorted(
        {canonical_form(each).latex for each in spellings(family, *Random(family).sample(range(2, 10), 2))}
    )
    prints = {formula: symbolic.fingerprint(formula).result() for formula in formulas}
    apart = [(a, b) for a, b in combinations(formulas, 2) if not prints[a].meets(prints[b])]
    verifier = symbolic._verifier
    assert apart
    assert verifier._queue(lambda: [pair for pair in apart if verifier._ask("equal", *pair)]).result() == []


@pytest.mark.parametrize("seed", range(4))
async def test_groups_are_those_of_comparing_every_answer_with_every_leader(seed):
    random = Random(seed)
    pool = [
        each for family in random.sample(sorted(FAMILIES), 3) for each in spellings(family, 2, random.choice([3, 4]))
    ]
    # Percentages come last in a vote's order, and equations first.
    answers = sorted({each for each in random.sample(pool, 24) if "%" not in each}, key=lambda a: ("=" not in a, a))
    answers = list({canonical_form(each).key: each for each in answers if not canonical_form(each).aliases}.values())
    expected = []
    for index, answer in enumerate(answers):
        if members := next((members for members in expected if equivalent(answers[members[0]], answer)), None):
            members.append(index)
        else:
            expected.append([index])
    assert 1 < len(expected) < len(answers)
    assert await group(resolve_kind("math"), answers) == expected


def test_cached_predictions_give_the_same_parse():
    formulas = [each for a, b in [(2, 3), (71, 4)] for family in FAMILIES for each in spellings(family, a, b)[::4]]
    script = f"""
import sympy
from symbolic_process import formulas, prediction_cache

def tree(latex):
    try:
        return sympy.srepr(formulas.parse.__wrapped__(latex), order="none")
    except Exception:
        return None

plain = [tree(each) for each in {formulas!r}]
prediction_cache.cache_predictions()
assert plain == [tree(each) for each in {formulas!r}]
assert plain.count(None) < len(plain) / 4 and prediction_cache._predictions.cache_info().hits
"""
    script = f"import sys; sys.path.insert(0, {str(Path(symbolic.__file__).parent)!r})\n{script}"
    subprocess.run([sys.executable, "-c", script], check=True)
