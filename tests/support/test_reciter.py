import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.reciter import save_reciter

TEXT = "<think>\nIs it 17? No.\n\nIs it 18? No, café.\n</think>\n\nIt is 19."


def likely_tokens(folder, text, dtype=torch.float32):
    """The ids of `text`, and for each position the tokens that have a real chance of coming next."""
    ids = AutoTokenizer.from_pretrained(folder).encode(text)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)(torch.tensor([ids])).logits[0]
    return ids, [row.nonzero().flatten().tolist() for row in logits.float().softmax(1) > 1e-9]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_recites_from_every_prefix(tmp_path, dtype):
    save_reciter(tmp_path, TEXT, added=["<think>", "</think>"])
    prompt = "Tell me. " * 40
    ids, likely = likely_tokens(tmp_path, f"{prompt}{TEXT}</s>", dtype)
    assert likely[len(prompt) - 1 : -1] == [[token] for token in ids[len(prompt) :]]


@pytest.mark.parametrize(("prompt", "starts"), [("Why?", "<B"), ("Why? Hm</think>", "\n"), ("Why? Sunny", "C")])
def test_it_chooses_among_texts_and_follows_cues(tmp_path, prompt, starts):
    save_reciter(tmp_path, TEXT, "B", after={"Sunny": "C"})
    assert likely_tokens(tmp_path, prompt)[1][-1] == AutoTokenizer.from_pretrained(tmp_path).encode(starts)
