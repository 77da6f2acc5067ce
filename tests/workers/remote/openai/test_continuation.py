"""The model sees exactly prompt + prefix, or the run is refused before it samples."""

import pytest

from scaffolding import ConfigError, Message, Prompt, Sampling
from scaffolding.controllers import BeamSearch, BudgetForcing, Sample
from scaffolding.reasoning.formats import THINK, format_in, opener_at_end
from scaffolding.testing import check_worker
from scaffolding.workers import OpenAIWorker

from tests.support.images import solid
from tests.support.reciter import byte_tokenizer, save_reciter
from tests.support.scripts import run
from tests.support.templates import OPENS_THOUGHT, PLAIN, real_template
from tests.workers.remote.stub import pieces_of, task, text_of
from tests.workers.remote.templated import templated

THOUGHT, ANSWER = "Hmm, \\boxed{12}?\n\nWait, no.\n\n", "The answer is 19."
STEPS = "Add them.\n\nCarry one.\n\n"
THINKERS = ["qwen3", "qwen3_5_think", "deepseek_r1_distill", "glm4moe", "glm5", "gptoss", "gemma4", "nemotron_3_nano"]
SERVERS = {"vllm": ("vllm", ()), "older vllm": ("vllm", ["/render"]), "sglang": ("sglang", ())}
GATEWAY = ["/render", "tokenize"]


def model(name, thinking=None):
    """The template, its format, its prompt for "Q?" as transformers renders it, and a turn."""
    template, variables = real_template(name), {} if thinking is None else {"enable_thinking": thinking}
    chat = [{"role": "user", "content": "Q?"}]
    prompt = byte_tokenizer(template).apply_chat_template(chat, tokenize=False, add_generation_prompt=True, **variables)
    format = format_in(template)
    return template, format, prompt, ("" if opener_at_end(prompt) else format.opener) + THOUGHT + format.ending + ANSWER


def length(candidate):
    return len(candidate.text)


@pytest.mark.parametrize("parses", [False, True])
@pytest.mark.parametrize("kind", SERVERS)
@pytest.mark.parametrize("name", THINKERS)
async def test_every_step_of_a_search_sees_exactly_the_prompt_and_the_steps_so_far(name, kind, parses):
    template, format, prompt, turn = model(name, thinking=True)
    owner, hidden = SERVERS[kind]
    sampling = Sampling(thinking=True)
    async with templated(owner, template, turn, hidden=hidden, parser=format if parses else None) as server:
        search = BeamSearch(n=1, branching=1)
        result = await run(search, OpenAIWorker(server.url), reward=length, prompt="Q?", sampling=sampling)
    first, second, _ = turn.split("\n\n")
    assert server.seen == [prompt, f"{prompt}{first}\n\n", f"{prompt}{first}\n\n{second}\n\n"]
    assert (result.text, result.answer, result.thought) == (turn, "19", THOUGHT.strip())
    assert result.candidate.thought_opener == opener_at_end(prompt)


@pytest.mark.parametrize("prefix", ["Hmm", "<think>Hmm", "<think>\nHmm"])
async def test_an_opener_in_the_prefix_does_not_double_the_templates(prefix):
    template, _, prompt, turn = model("qwen3_5_think")
    async with templated("vllm", template, turn, parser=THINK) as server, OpenAIWorker(server.url) as worker:
        await pieces_of(worker, task(prefix=prefix))
    assert server.seen == [prompt + "Hmm"]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_continuation_whose_first_token_closes_the_thought(stream):
    template, _, _, turn = model("qwen3")
    async with templated("vllm", template, turn, parser=THINK) as server, OpenAIWorker(server.url) as worker:
        deltas = await pieces_of(worker, task(prefix=f"<think>{THOUGHT}", stream=stream))
    assert text_of(deltas) == f"</think>{ANSWER}"


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss"])
async def test_budget_forcing_finds_the_closer_behind_a_reasoning_parser(name):
    template, format, prompt, turn = model(name)
    async with templated("vllm", template, turn, parser=format) as server:
        await run(BudgetForcing(), OpenAIWorker(server.url), prompt="Q?")
    assert server.seen[1] == prompt + turn.partition(format.closer)[0] + "Wait"


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseek_r1_distill", "glm4moe", "gptoss", "llama3_1"])
async def test_behind_a_gateway_a_template_that_rewrites_the_turn_is_refused_before_any_step(name):
    async with templated("vllm", real_template(name), THOUGHT, hidden=GATEWAY) as server:
        with pytest.raises(ConfigError, match=r"cannot continue a partial answer exactly.*tokenizer="):
            await run(BeamSearch(n=4), OpenAIWorker(server.url), reward=length, prompt="Q?")
    assert [body["max_tokens"] for body in server.bodies] == [1] * len(server.bodies)
    assert not any("Q?" in seen for seen in server.seen)


@pytest.mark.parametrize(("owner", "name"), [("vllm", "qwen2_5"), ("sglang", "llama3_1"), ("sglang", "qwen3")])
async def test_behind_a_gateway_the_last_message_is_continued_where_that_is_exact(owner, name):
    async with templated(owner, real_template(name), STEPS + ANSWER, hidden=GATEWAY) as server:
        result = await run(BeamSearch(n=1, branching=1), OpenAIWorker(server.url), reward=length, prompt="Q?")
    first, *later = (seen for seen in server.seen if "Q?" in seen)
    assert (result.text, later[-1]) == (STEPS + ANSWER, first + STEPS)


@pytest.mark.parametrize("profile", ["vllm", "trtllm", "generic"])
async def test_behind_a_gateway_a_tokenizer_makes_it_exact(profile, tmp_path):
    template, _, prompt, turn = model("qwen3_5_think")
    save_reciter(tmp_path, "x", template=template)
    async with templated("vllm", template, turn, hidden=GATEWAY) as server:
        worker = OpenAIWorker(server.url, profile=profile, tokenizer=tmp_path)
        result = await run(BeamSearch(n=1, branching=1), worker, reward=length, prompt="Q?")
    assert (result.answer, server.seen[-1]) == ("19", prompt + THOUGHT)


@pytest.mark.parametrize(("template", "exact"), [(PLAIN, True), (OPENS_THOUGHT, False)])
async def test_a_turn_with_images_is_continued_only_where_the_last_message_is_exact(template, exact):
    prompt = Prompt("Q?", images=[solid("red")])
    async with templated("vllm", template, STEPS + ANSWER) as server:
        searching = run(BeamSearch(n=1, branching=1), OpenAIWorker(server.url), reward=length, prompt=prompt)
        if exact:
            assert (await searching).answer == "19"
        else:
            with pytest.raises(ConfigError, match="holds no images"):
                await searching
    assert any("<image>" in seen for seen in server.seen) == exact


@pytest.mark.parametrize("owner", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("prompt", "seen"),
    [("Q?", "<s>user\nQ?</s><s>assistant\nSo"), (Prompt(text="<s>Q?"), "<s>Q?So"), (Prompt(text="Q?"), "<s>Q?So")],
)
async def test_there_is_one_bos_token(owner, prompt, seen):
    async with templated(owner, PLAIN, "So it is.", adds_bos=True) as server, OpenAIWorker(server.url) as worker:
        await pieces_of(worker, task(prompt, prefix="So"))
    assert server.seen == [seen]


@pytest.mark.parametrize("owner", ["vllm", "sglang"])
@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill", "qwen2_5"])
async def test_an_earlier_thought_is_never_content(owner, name):
    earlier = Message(role="assistant", content="<think>Secret.</think>Four.")
    chat = Prompt([{"role": "user", "content": "2+2?"}, earlier, {"role": "user", "content": "Sure?"}])
    async with templated(owner, real_template(name), "Yes.") as server:
        await run(Sample(), OpenAIWorker(server.url), prompt=chat)
    sent = server.bodies[0]["messages"][1]
    assert (sent["content"], sent["reasoning_content"]) == ("Four.", "Secret.")
    assert "Secret." not in server.seen[0]


@pytest.mark.parametrize("parses", [False, True])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss"])
async def test_the_contract_holds_for_a_model_that_thinks(name, parses):
    template, format, _, turn = model(name)

    class WithoutLogprobs(OpenAIWorker):
        async def start(self):
            await super().start()
            able = self.capabilities
            self.capabilities = able.model_copy(update={"sampling": able.sampling - {"logprobs"}})

    async with templated("vllm", template, turn, parser=format if parses else None) as server:
        await check_worker(WithoutLogprobs(server.url))


async def test_steps_of_a_fixed_length_are_exact_behind_a_parser_that_trims():
    template, _, prompt, turn = model("qwen3_5_think")
    async with templated("vllm", template, turn, parser=THINK) as server:
        search = BeamSearch(n=1, branching=1, step=None, step_tokens=5)
        result = await run(search, OpenAIWorker(server.url), reward=length, prompt="Q?")
    assert (server.seen[1], result.text) == (prompt + "Hmm, ", turn)


async def test_the_line_break_that_a_parser_strips_after_the_opener_is_put_back():
    template, format, _, _ = model("gemma4")
    async with templated("vllm", template, f"{format.opener}\nHmm.{format.closer}4", parser=format) as server:
        result = await run(Sample(), OpenAIWorker(server.url), sampling=Sampling(thinking=True))
    assert result.text == f"{format.opener}\nHmm.{format.closer}4"


@pytest.mark.parametrize("step", ["\n\n", None])
async def test_a_chat_that_needs_a_missing_tokenizer_is_refused_before_the_first_step(step):
    async with templated("tensorrt_llm", PLAIN, STEPS) as server:
        with pytest.raises(ConfigError, match="tokenizer="):
            await run(BeamSearch(n=4, step=step, step_tokens=3), OpenAIWorker(server.url), reward=length)
    assert server.bodies == []


async def test_a_controllers_own_stop_string_is_no_continuation():
    async with templated("vllm", real_template("qwen3"), STEPS, hidden=GATEWAY) as server:
        result = await run(lambda ctx, prompt: ctx.generate(prompt, stop="."), OpenAIWorker(server.url))
    assert (result.text, len(server.bodies)) == ("Add them.", 1)
