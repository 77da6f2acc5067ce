"""A count that fails skips the check without a word, so each family's is tried."""

import pytest

from scaffolding.workers.common import hub
from scaffolding.workers.common.pretrained import model_class
from scaffolding.workers.hf_generate.batching_checks import TESTED_WITH_IMAGES
from scaffolding.workers.hf_generate.memory_plan import _count_parameters

from tests.workers.hf_generate.helpers import FAMILIES, save_family, save_vision


@pytest.mark.parametrize("family", [*FAMILIES, *sorted(TESTED_WITH_IMAGES)])
def test_the_count_from_the_config_is_that_of_the_loaded_model(family, tmp_path):
    (save_vision if family in TESTED_WITH_IMAGES else save_family)(tmp_path, family)
    config = hub.load_config(tmp_path, family)
    model_cls, _ = model_class(config, family)
    assert _count_parameters(model_cls, config) == model_cls.from_pretrained(tmp_path).num_parameters()
