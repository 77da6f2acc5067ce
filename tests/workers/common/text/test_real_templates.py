"""Our prompts against transformers', on the chat templates of current models."""

import pytest

from scaffolding import Candidate, ConfigError, GenerateTask, Prompt, Sampling
from scaffolding.workers.common.text.tokenizer import Tokenizer
from scaffolding.workers.engine.request import Request

from tests.support.reciter import byte_tokenizer
from tests.support.templates import real_template, real_template_names

QUESTION = [{"role": "user", "content": "What is 2 + 2?"}]
ALWAYS_THINK = (
    *("deepseek_r1_distill", "deepseekv3", "gptoss", "lfm2_2_5_v3", "lfm2_2_5_v5", "qwen3_thinking_2507"),
    *(name for name in real_template_names() if name.startswith(("glm5_3", "mistral_large", "muse", "olmo3_think"))),
)
# These take only a list of content parts, which their models' processors give them.
NEED_PARTS = "idefics2", "idefics3", "llava_next", "smolvlm", "smolvlm_v2"


@pytest.fixture(scope="module", params=[name for name in real_template_names() if name not in NEED_PARTS])
def model(request):
    hf_tokenizer = byte_tokenizer(real_template(request.param))
    return request.param, hf_tokenizer, Tokenizer(hf_tokenizer, len(hf_tokenizer), 20_000)


def ours(tokenizer, prompt, prefix="", **sampling):
    task = GenerateTask(prompt=prompt, prefix=prefix, sampling=Sampling(**sampling))
    ids = tokenizer.encode_prompt(prompt, tokenizer.thinking.variables(task.sampling))
    request = Request(ids, task, tokenizer, frozenset(), 20_000)
    return list(request.sequence.tokens), request.start


def theirs(hf_tokenizer, chat, **variables):
    return hf_tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False, **variables)


def switch(name, thinking):
    """The variables that the model's card gives."""
    if name.startswith(("mistral_medium", "inkling")):
        return {"reasoning_effort": "high" if thinking else "none"}
    return {"thinking" if name.startswith("deepseekv3") else "enable_thinking": thinking}


@pytest.mark.parametrize("thinking", [None, True, False])
def test_the_prompt_equals_transformers(model, thinking):
    name, hf_tokenizer, tokenizer = model
    variables = {} if thinking is None else switch(name, thinking)
    expected = hf_tokenizer.encode(theirs(hf_tokenizer, QUESTION, **variables))
    assert ours(tokenizer, Prompt(QUESTION), chat_template_kwargs=variables)[0] == expected
    if thinking is False and name in ALWAYS_THINK:
        with pytest.raises(ConfigError, match="thinking=False"):
            ours(tokenizer, Prompt(QUESTION), thinking=False)
        return
    ids, start = ours(tokenizer, Prompt(QUESTION), thinking=thinking)
    assert ids == expected
    if thinking is not None and tokenizer.thinking.thinks:
        assert start.may_think == thinking


def test_a_continuation_inside_a_thought_is_prompt_and_prefix(model):
    name, hf_tokenizer, tokenizer = model
    marks, prompt = tokenizer.thinking.format, theirs(hf_tokenizer, QUESTION, **switch(name, True))
    opener = marks.opener if marks else "<think>"
    opened = prompt.rstrip().endswith(opener)
    prefix = "Hmm. Wait" if opened else f"{opener}\nHmm. Wait"
    ids, start = ours(tokenizer, Prompt(QUESTION), prefix, thinking=True)
    assert (ids, start.opener) == (hf_tokenizer.encode(prompt + prefix), opener if opened else "")
    if opened:
        assert ours(tokenizer, Prompt(QUESTION), prompt[prompt.rindex(opener) :] + prefix, thinking=True)[0] == ids


def test_the_template_decides_whether_a_later_turn_sees_the_thought(model):
    _, hf_tokenizer, tokenizer = model
    marks = tokenizer.thinking.format
    text = f"{marks.opener}Hmm.{marks.ending}Four." if marks else "<think>Hmm.</think>Four."
    later = Candidate(prompt=QUESTION, text=text, token_ids=hf_tokenizer.encode(text)).reply("Sure?")
    thought = dict.fromkeys(["reasoning_content", "reasoning", "thinking"], "Hmm.")
    chat = [*QUESTION, {"role": "assistant", "content": "Four.", **thought}, {"role": "user", "content": "Sure?"}]
    assert ours(tokenizer, later)[0] == hf_tokenizer.encode(theirs(hf_tokenizer, chat))


@pytest.mark.parametrize(
    ("name", "effort", "variables"),
    [
        ("gptoss", "low", {"reasoning_effort": "low"}),
        ("muse_glimmer", "low", {"reasoning_strength": "low"}),
        ("mistral_medium_3_5", "high", {"reasoning_effort": "high"}),
        ("mistral_medium_3_5", "low", "it takes high"),
        ("nemotron_3_super", "low", {"low_effort": True}),
        ("nemotron_3_ultra", "medium", {"medium_effort": True}),
        ("qwen3_8", "low", {"reasoning_effort": "low"}),
        ("qwen3_8", "high", "it takes low, medium, xhigh"),
        ("glm5_3", "low", {"reasoning_effort": "low"}),
        ("glm5_3", "medium", "it takes low, high, max"),
        ("qwen3", "low", "no levels of effort"),
    ],
)
def test_an_effort_changes_the_prompt_or_is_refused(name, effort, variables):
    hf_tokenizer = byte_tokenizer(real_template(name))
    tokenizer = Tokenizer(hf_tokenizer, len(hf_tokenizer), 20_000)
    if isinstance(variables, str):
        with pytest.raises(ConfigError, match=variables):
            ours(tokenizer, Prompt(QUESTION), reasoning_effort=effort)
    else:
        text = hf_tokenizer.decode(ours(tokenizer, Prompt(QUESTION), reasoning_effort=effort)[0])
        assert text == theirs(hf_tokenizer, QUESTION, **variables) != theirs(hf_tokenizer, QUESTION)
