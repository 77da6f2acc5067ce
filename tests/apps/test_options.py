import argparse

import pytest

from scaffolding import ConfigError, Sampling
from scaffolding.apps import options


def run_options(*flags):
    parser = argparse.ArgumentParser()
    options.add_run_flags(parser)
    return options.run_options_from(parser.parse_args(flags))


def test_a_flag_that_is_not_given_stays_unset():
    assert run_options()["sampling"].model_fields_set == set()
    assert run_options()["system"] is None
    assert run_options("--top-k", "0", "--temperature", "0.8")["sampling"].model_fields_set == {"top_k", "temperature"}


def test_each_flag_sets_its_field():
    found = run_options(
        *["--no-thinking", "--reasoning-effort", "High", "--top-k", "20", "--min-p", "0.1", "--system", "Be brief."],
        *["--repetition-penalty", "1.1", "--presence-penalty", "-0.5", "--frequency-penalty", "0.25"],
        *["--chat-template-kwargs", '{"b": 1, "a": "x"}', "--stop", "END", "--stop", "Q:", "--stop", "END"],
    )
    assert found["system"] == "Be brief."
    assert found["sampling"] == Sampling(
        thinking=False,
        reasoning_effort="high",
        top_k=20,
        min_p=0.1,
        repetition_penalty=1.1,
        presence_penalty=-0.5,
        frequency_penalty=0.25,
        chat_template_kwargs={"a": "x", "b": 1},
        stop=["END", "Q:"],
    )
    assert run_options("--thinking")["sampling"].thinking is True


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (r"\n\nQ:", "\n\nQ:"),
        ("\n", "\n"),
        (r"\boxed{\text", r"\boxed{\text"),
        (r"\\nu", r"\nu"),
        ("é→\\", "é→\\"),
    ],
)
def test_a_stop_string_can_hold_a_newline_and_latex(typed, meant):
    assert run_options("--stop", typed)["sampling"].stop == (meant,)


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--top-k", "-1", "greater than or equal to 0"),
        ("--min-p", "2", "less than or equal to 1"),
        ("--repetition-penalty", "0", "greater than or equal to 0.01"),
        ("--presence-penalty", "nan", "finite"),
        ("--frequency-penalty", "1000", "less than or equal to 100"),
        ("--reasoning-effort", "very high", "such as low, medium or high"),
        ("--chat-template-kwargs", "{enable_thinking: False}", "must be a JSON object"),
        ("--chat-template-kwargs", "[1]", "must be a JSON object"),
        ("--chat-template-kwargs", '{"messages": []}', "'messages' is not a variable"),
        ("--stop", "", "is empty"),
        ("--stop", "caf\udce9", "not valid UTF-8"),
        ("--system", "caf\udce9", "not valid UTF-8"),
    ],
)
def test_a_bad_value_names_its_flag_and_the_cause(flag, value, cause):
    with pytest.raises(ConfigError, match=f"^{flag}.*{cause}"):
        run_options(flag, value)
