"""A broker whose packet limit is below our frames'."""

import pytest

from scaffolding import ConfigError, PromptTooLong, Scaffold, workers
from scaffolding.controllers import MajorityVote, Sample
from scaffolding.testing import ScriptedWorker

from tests.support.broker import Broker

pytestmark = pytest.mark.slow


@pytest.fixture
def broker(tmp_path):
    with Broker(tmp_path, max_packet=20_000) as broker:
        yield broker


async def test_only_a_task_above_the_limit_fails_and_it_names_the_limit(broker, join_here):
    await join_here(ScriptedWorker("x" * 100_000))
    async with Scaffold(workers.MqttWorker(broker.url())) as scaffold:
        with pytest.raises(
            PromptTooLong, match=r"holds 19,6\d\d: shorten the input, or raise the MQTT broker's packet"
        ):
            await scaffold.run(Sample(), "Q" * 30_000)
        result = await scaffold.run(MajorityVote(n=8), "Q" * 19_000, kind="text")
    assert [len(candidate.text) for candidate in result.candidates] == [100_000] * 8
    assert {span.attempts for span in result.trace.spans if span.kind == "generate"} == {1}


async def test_a_limit_that_fits_no_frame_is_refused(tmp_path):
    with Broker(tmp_path, max_packet=500) as broker, pytest.raises(ConfigError, match="packets of only 500 bytes"):
        async with workers.MqttWorker(broker.url()):
            pass
