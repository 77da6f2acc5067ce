"""`scaffolding join --adapter`, with a real broker and real PEFT adapters."""

import pytest

from scaffolding import Prompt, Sampling, Scaffold, workers
from scaffolding.controllers import MajorityVote, WithAdapters

from tests.support import until
from tests.support.models import assert_matches, save_adapter, save_random, small_config
from tests.workers.distributed.mqtt.programs import PATIENT


@pytest.mark.slow
async def test_a_member_offers_its_adapter_and_one_without_is_refused(broker, join, join_here, tmp_path, caplog):
    base = save_random(tmp_path / "base", small_config())
    adapted = save_adapter(tmp_path / "a", tmp_path / "base", target_modules="all-linear")
    await join("--dtype", "float32", "--adapter", f"a={tmp_path / 'a'}", "--name", "base", worker=tmp_path / "base")
    async with Scaffold(workers.MqttWorker(broker.url(), wait=PATIENT, silence=PATIENT)) as scaffold:
        await join_here(workers.TorchWorker(tmp_path / "base", dtype="float32", cache_tokens=256), model="base")
        await until(lambda: "A client refused this member" in caplog.text)
        assert "the adapter 'a'" in caplog.text
        vote = MajorityVote(WithAdapters(names=[None, "a"]), n=2)
        sampling = Sampling(temperature=0, max_tokens=4, logprobs=True)
        result = await scaffold.run(vote, Prompt(token_ids=[5, 6, 7]), sampling=sampling)
    for model, candidate in zip((base, adapted), result.candidates, strict=True):
        assert_matches(model, [5, 6, 7], candidate)
