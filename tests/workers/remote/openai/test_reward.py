"""The score routes of vLLM and SGLang, as their sources describe them. Ours is tested for real."""

import math

import pytest

from scaffolding import Candidate, ConfigError, Prompt, ScoreTask, WorkerError
from scaffolding.workers import connect

from tests.support import SMOL
from tests.workers.remote.stub import stub

USAGE = {"usage": {"prompt_tokens": 9}}


async def score(owner, reply, text="A", prompt="Q?", **options):
    async with stub(lambda _: reply, owner=owner) as server, connect(server.url, reward=True, **options) as worker:
        outcome = await worker.score(ScoreTask(candidate=Candidate(prompt=prompt, text=text)))
    return outcome, server.requests[-1].path, server.bodies[0]


def chat(answer):
    return [{"role": "user", "content": "Q?"}, {"role": "assistant", "content": answer}]


@pytest.mark.parametrize(
    ("logits", "label", "value"),
    [([-3.5], None, -3.5), ([0, math.log(3)], None, 0.75), ([1000, 1000, 1000 + math.log(2)], 0, 0.25)],
)
async def test_vllm_classifies_the_chat(logits, label, value):
    outcome, path, body = await score("vllm", {"data": [{"probs": logits}]} | USAGE, label=label)
    assert (outcome.value, outcome.tokens) == (pytest.approx(value), 9)
    assert (path, body) == ("/classify", {"model": "m", "messages": chat("A"), "use_activation": False})


async def test_vllm_reads_a_pair_or_the_text():
    outcome, path, body = await score("vllm", {"data": [{"score": 2.5}]}, reads="pair")
    assert (outcome.value, path, body["text_1"], body["text_2"]) == (2.5, "/score", "Q?", "A")
    _, path, body = await score("vllm", {"data": [{"probs": [1]}]}, reads="text")
    assert (path, body["input"]) == ("/classify", "A")


async def test_vllm_scores_the_last_step_as_the_embedded_process_reward_does():
    reply = {"data": [{"data": [[0.2, 0.8], [0.5, 0.5]]}]}
    outcome, path, body = await score("vllm", reply, "one<extra_0>1\n\ntwo\n\n", step_tag="<extra_0>")
    assert (outcome.value, path) == (pytest.approx(0.5), "/pooling")
    assert body["messages"] == chat("one 1<extra_0>two<extra_0>")


async def test_sglang_gets_the_rendered_chat_on_the_route_without_a_softmax():
    reply = {"embedding": [-24.25], "meta_info": {"prompt_tokens": 9}}
    outcome, path, body = await score("sglang", reply, model=SMOL)
    assert (outcome.value, outcome.tokens, path) == (-24.25, 9, "/classify")
    assert body["text"].endswith("user\nQ?<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n")


@pytest.mark.parametrize(
    ("owner", "reply", "options", "error", "message"),
    [
        ("library", {}, {}, ConfigError, "no score route"),
        ("sglang", {}, {"step_tag": "x"}, ConfigError, "neither steps nor pairs"),
        ("vllm", {}, {"reads": "all"}, ConfigError, "reads must be"),
        ("vllm", {}, {"prompt": Prompt(token_ids=[1])}, ConfigError, "token ids"),
        ("vllm", {"data": [{"probs": [1, 2, 3]}]}, {}, ConfigError, "3 outputs"),
        ("vllm", {"data": [{"probs": [1, 2]}]}, {"label": 2}, ConfigError, "2 outputs"),
        ("vllm", {"data": [{"data": []}]}, {"step_tag": "x"}, ConfigError, "0 of 1 steps"),
        ("vllm", {"data": []}, {}, WorkerError, "unexpected shape"),
    ],
)
async def test_mistakes(owner, reply, options, error, message):
    with pytest.raises(error, match=message):
        await score(owner, reply, **options)


async def test_our_server_without_a_reward():
    cards = [{"id": "m", "owned_by": "scaffolding", "capabilities": {"score": False}}]
    async with stub(None, cards=cards) as server:
        with pytest.raises(ConfigError, match="--reward"):
            await connect(server.url, reward=True).__aenter__()


THINKING = "<think>Is it 5?\n\n \n\nNo.</think>It is 4."


@pytest.mark.parametrize(("reads", "field"), [("chat", "messages"), ("pair", "text_2"), ("text", "input")])
async def test_an_outcome_reward_reads_only_the_final_text(reads, field):
    _, _, body = await score("vllm", {"data": [{"probs": [1], "score": 1}]}, THINKING, reads=reads)
    assert body[field] == (chat("It is 4.") if reads == "chat" else "It is 4.")


async def test_a_process_reward_reads_the_thought_and_no_empty_paragraph():
    reply = {"data": [{"data": [[0.2, 0.8], [0.5, 0.5]]}]}
    _, _, body = await score("vllm", reply, f"{THINKING}\n\n<extra_0>\n\n\n", step_tag="<extra_0>")
    assert body["messages"] == chat("<think>Is it 5?<extra_0>No.</think>It is 4.<extra_0>")
