"""`scaffolding ask` against a server on loopback, with the replies and the limits that real servers have."""

import json

import pytest

from scaffolding.apps.cli.main import main

from tests.apps.mock_server import mock_server
from tests.support import need_module

need_module("aiohttp")


@pytest.fixture
def ask(capsys):
    def ask(server, *flags, controller="sample"):
        status = main(
            ["ask", "What is 9 times 4?", "--worker", server.url, "--controller", controller, "--json", *flags]
        )
        out, err = capsys.readouterr()
        assert status == 0, err
        return json.loads(out)

    return ask


RUN_ON = "9 * 4 = 36\n#### 36\n\nProblem: What is 2 + 9?\n#### 11"


@pytest.mark.parametrize("stop", ["Problem:", r"\n\nProblem"])
@pytest.mark.parametrize("thought", ["", "<think>\n\nProblem: nine fours. #### 35</think>"], ids=["plain", "thinking"])
def test_a_stop_string_ends_a_model_that_runs_on(ask, stop, thought):
    with mock_server(thought + RUN_ON) as server:
        assert ask(server, "--stop", stop)["answer"] == "36"


GUESS, FINAL = "Maybe \\boxed{32}. No.", "The answer is 36."


@pytest.mark.parametrize(
    "message",
    [
        {
            "content": [
                {"type": "thinking", "thinking": [{"type": "text", "text": GUESS}]},
                {"type": "text", "text": FINAL},
            ]
        },
        {"content": FINAL, "reasoning_content": GUESS},
        {"content": FINAL, "reasoning": GUESS},
        {"content": f"{GUESS}</think>{FINAL}"},
        {"content": f"[THINK]{GUESS}[/THINK]{FINAL}"},
    ],
    ids=["parts", "reasoning_content", "reasoning", "opened by the template", "Mistral's tags"],
)
def test_a_guess_in_the_thought_is_not_the_answer(ask, message):
    with mock_server(message) as server:
        found = ask(server)
    assert (found["answer"], found["thought"], found["final_text"]) == ("36", GUESS, FINAL)


@pytest.mark.parametrize("flags", [("--max-tokens", "2048"), ("--max-tokens", "100000"), ()], ids=str)
@pytest.mark.parametrize("card", [{"max_model_len": 2048}, {}], ids=["stated", "unstated"])
def test_a_limit_that_leaves_no_room_for_the_prompt_is_lowered(ask, card, flags):
    with mock_server("so " * 900 + FINAL, context=2048, **card) as server:
        found = ask(server, *flags, controller="vote(n=3)")
    assert (found["answer"], found["cut_off"], found["errors"]) == ("36", 0, [])


@pytest.mark.parametrize("card", [{"max_model_len": 2048}, {}], ids=["stated", "unstated"])
def test_a_search_that_reaches_the_end_of_the_context_gives_its_best_path(ask, card, tmp_path):
    (tmp_path / "reward.py").write_text("def length(candidate): return len(candidate.text)")
    with mock_server("so " * 699 + "on\n\nmore", context=2048, owned_by="vllm", **card) as server:
        found = ask(server, "--reward", f"{tmp_path}/reward.py:length", controller="beam(n=2, branching=2)")
    assert found["text"].count("on\n\n") == 2
    assert {each["finish_reason"] for each in found["candidates"]} == {"length"}
    assert found["cut_off"] == len(found["candidates"])


def test_the_default_limit_lets_a_long_thought_finish_and_a_low_one_is_counted(ask):
    with mock_server(f"<think>{GUESS} {'Wait. ' * 20_000}</think>{FINAL}") as server:
        assert [ask(server, controller="vote(n=2)")[name] for name in ("answer", "cut_off")] == ["36", 0]
        assert [ask(server, "--max-tokens", "1024")[name] for name in ("answer", "cut_off")] == [None, 1]


def test_the_controls_reach_the_server(ask):
    sampling = {"top_k": 7, "min_p": 0.1, "repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.3}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in sampling.items()]
    with mock_server(FINAL, owned_by="vllm") as server:
        ask(server, *flags, "--system", "Be brief.", "--no-thinking", "--chat-template-kwargs", '{"style": "dry"}')
    body = server.bodies[-1]
    assert sampling.items() <= body.items()
    assert body["messages"][0] == {"role": "system", "content": "Be brief."}
    assert {"enable_thinking": False, "style": "dry"}.items() <= body["chat_template_kwargs"].items()
