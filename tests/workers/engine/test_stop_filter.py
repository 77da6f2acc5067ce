"""A request that sees only the tokens it watches for, against one that sees them all."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from scaffolding import GenerateTask, Prompt, Sampling
from scaffolding.workers.common.tokenizer import Vocabulary
from scaffolding.workers.engine.request import Request
from scaffolding.workers.engine.runner.sampling_batch import NOT_FINITE
from scaffolding.workers.engine.stop_filter import Alerts, watch_for

from tests.support import SMOL


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="module")
def vocabulary(tokenizer):
    return Vocabulary(tokenizer, len(tokenizer), context=100)


@pytest.fixture(scope="module")
def raised(vocabulary, tokenizer):
    alerts = Alerts(vocabulary.pieces, [tokenizer.eos_token_id, len(tokenizer) + 3])
    return lambda tokens, watches: alerts.raised(np.array(tokens), np.full(len(tokens), watches)).tolist()


@given(
    parts=st.lists(st.text("ab \né漢🦀", max_size=12) | st.just("<|im_end|>"), max_size=4),
    stops=st.lists(st.text("ab\né🦀", min_size=1, max_size=3), max_size=3),
    ignore_eos=st.booleans(),
    reports=st.sets(st.integers(0, 20)),
)
def test_the_other_tokens_can_bypass_it(vocabulary, tokenizer, raised, parts, stops, ignore_eos, reports):
    task = GenerateTask(prompt=Prompt("Hi"), sampling=Sampling(stop=stops, ignore_eos=ignore_eos))

    def deltas(sees):
        request = Request([1], task, vocabulary, frozenset([tokenizer.eos_token_id]), 1000)
        for index, token in enumerate(tokenizer.encode("".join(parts))):
            if not sees([token], request.sequence.watches)[0]:
                request.sequence.tokens.append(token)
            elif request.accept(token, None):
                break
            if index in reports:
                yield request.report()
        yield request.report()

    assert list(deltas(raised)) == list(deltas(lambda *_: [True]))


def test_which_tokens_are_raised(tokenizer, raised):
    tokens = [*tokenizer.encode(" the end.\n\n<|im_end|>"), NOT_FINITE]
    assert raised(tokens, watch_for(["\n\n"], end=True)) == [False, False, False, True, True, True]
    assert raised(tokens, watch_for([], end=False)) == [False, False, False, False, False, True]
