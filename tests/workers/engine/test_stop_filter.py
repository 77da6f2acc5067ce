"""A request that sees only the tokens that the stop filter flags, against one that sees them all."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from scaffolding import GenerateTask, Prompt, Sampling
from scaffolding.workers.common.text.tokenizer import Tokenizer
from scaffolding.workers.engine.request import Request
from scaffolding.workers.engine.runner.sampling_batch import NOT_FINITE
from scaffolding.workers.engine.stop_filter import StopFilter, stop_mask_of

from tests.support import SMOL


@pytest.fixture(scope="module")
def hf_tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="module")
def tokenizer(hf_tokenizer):
    return Tokenizer(hf_tokenizer, len(hf_tokenizer), context=100)


@pytest.fixture(scope="module")
def flagged(tokenizer, hf_tokenizer):
    stop_filter = StopFilter(tokenizer.pieces, [hf_tokenizer.eos_token_id, len(hf_tokenizer) + 3])
    return lambda tokens, stop_mask: stop_filter.flagged(np.array(tokens), np.full(len(tokens), stop_mask)).tolist()


@given(
    parts=st.lists(st.text("ab \né漢🦀", max_size=12) | st.just("<|im_end|>"), max_size=4),
    stops=st.lists(st.text("ab\né🦀", min_size=1, max_size=3), max_size=3),
    ignore_eos=st.booleans(),
    reports=st.sets(st.integers(0, 20)),
)
def test_the_other_tokens_can_bypass_it(tokenizer, hf_tokenizer, flagged, parts, stops, ignore_eos, reports):
    task = GenerateTask(prompt=Prompt("Hi"), sampling=Sampling(stop=stops, ignore_eos=ignore_eos))

    def deltas(sees):
        request = Request([1], task, tokenizer, frozenset([hf_tokenizer.eos_token_id]), 1000)
        for index, token in enumerate(hf_tokenizer.encode("".join(parts))):
            if not sees([token], request.sequence.stop_mask)[0]:
                request.sequence.tokens.append(token)
            elif request.accept(token, None):
                break
            if index in reports:
                yield request.take_delta()
        yield request.take_delta()

    assert list(deltas(flagged)) == list(deltas(lambda *_: [True]))


def test_which_tokens_are_flagged(hf_tokenizer, flagged):
    tokens = [*hf_tokenizer.encode(" the end.\n\n<|im_end|>"), NOT_FINITE]
    assert flagged(tokens, stop_mask_of(["\n\n"], end=True)) == [False, False, False, True, True, True]
    assert flagged(tokens, stop_mask_of([], end=False)) == [False, False, False, False, False, True]
