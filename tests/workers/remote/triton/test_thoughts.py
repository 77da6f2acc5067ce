"""Thinking models behind a deployment, which decodes its replies without special tokens."""

import pytest

from scaffolding import ConfigError, GenerateTask, Prompt, Sampling
from scaffolding.workers.remote.triton.text import TextProcessor

from tests.support.reciter import byte_tokenizer
from tests.support.templates import chat_template
from tests.support.thoughts import FINAL, STYLES, THOUGHT


def deliver(style, written, prefix="", **sampling):
    """What is sent, and the delta that we make of it when the model writes `written`."""
    tokenizer = byte_tokenizer(style.template, text=style.text, special=style.special, added=style.added, eos=style.eos)
    processor = TextProcessor(tokenizer)
    task = GenerateTask(prompt=Prompt("Q?"), prefix=prefix, sampling=Sampling(**sampling))
    sent, start = processor.render(task)
    reply = tokenizer.decode(tokenizer.encode(written), skip_special_tokens=True)
    return sent, processor.to_delta(reply, task.sampling, start, 10)


@pytest.mark.parametrize("name", ["model-opened", "template-opened", "kimi", "gpt-oss"])
def test_a_turn_comes_back_as_it_was_written(name):
    style = STYLES[name]
    prompt, whole = deliver(style, style.text)
    assert (whole.text, whole.finish_reason) == (style.text, "end")
    assert deliver(style, style.text, stop=";")[1].text == style.text.replace(FINAL, "Nineteen it is;")
    prefix, rest = style.text.split("Hm")
    sent, delta = deliver(style, rest, prefix)
    assert (sent, delta.text) == (prompt + prefix, rest)
    assert deliver(style, prefix)[1].finish_reason == "length"


def test_a_thought_whose_end_would_be_erased_is_refused_unless_it_is_switched_off():
    template = chat_template("{{ '<|channel>thought\n<channel|>' if enable_thinking is false }}")
    style = STYLES["gemma4"]._replace(template=template)
    with pytest.raises(ConfigError, match=r"erases <channel\|>"):
        deliver(style, style.text)
    sent, delta = deliver(style, FINAL, thinking=False)
    assert sent.endswith("<channel|>") and delta.text == FINAL


def test_a_reply_that_reaches_the_end_of_the_context_is_cut_off(tmp_path):
    processor = TextProcessor.load(str(STYLES["model-opened"].save(tmp_path, context=100, generation={"top_k": 20})))
    _, start = processor.render(GenerateTask(prompt=Prompt("Q?")))
    reasons = [processor.to_delta(THOUGHT, processor.defaults, start, used).finish_reason for used in (10, 55)]
    assert (reasons, processor.defaults.top_k, processor.thinks) == (["end", "length"], 20, True)
