"""`scaffolding join --adapter`, with a real broker and real PEFT adapters."""

from scaffolding import Prompt, Sampling, Scaffold, workers
from scaffolding.controllers import MajorityVote, WithAdapters

from tests.support.models import assert_matches, save_adapter, save_random, small_config
from tests.workers.distributed.mqtt.programs import PATIENT


async def test_a_member_offers_its_adapter_and_one_without_is_refused(broker, launch, tmp_path):
    base = save_random(tmp_path / "base", small_config())
    adapted = save_adapter(tmp_path / "a", tmp_path / "base", target_modules="all-linear")
    join = ("join", broker.url("lab"), "--worker", tmp_path / "base", "--dtype", "float32")
    await launch(*join, "--adapter", f"a={tmp_path / 'a'}").says("Joined")
    async with Scaffold(workers.MqttWorker(broker.url("lab"), wait=PATIENT, silence=PATIENT)) as scaffold:
        await launch(*join).says("it lacks the adapter 'a'")
        vote = MajorityVote(WithAdapters(names=[None, "a"]), n=2)
        sampling = Sampling(temperature=0, max_tokens=4, logprobs=True)
        result = await scaffold.run(vote, Prompt(token_ids=[5, 6, 7]), sampling=sampling)
    for model, candidate in zip((base, adapted), result.candidates, strict=True):
        assert_matches(model, [5, 6, 7], candidate)
