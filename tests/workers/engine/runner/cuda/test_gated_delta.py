"""Gated DeltaNet by itself, at the head sizes of real models, against its recurrence in float64."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from scaffolding.workers.engine.models.config import GatedDeltaConfig
from scaffolding.workers.engine.models.interface import GatedDeltaWeights
from scaffolding.workers.engine.runner.reference.gated_delta import ReferenceGatedDelta
from scaffolding.workers.engine.runner.state_pool import empty_pool
from scaffolding.workers.engine.scheduler.batch import StatePlan
from scaffolding.workers.engine.scheduler.scheduler import SchedulerConfig

from tests.support import need_module

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton", "ignore::RuntimeWarning:numpy")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HALF = (torch.bfloat16, 0.02) if DEVICE.type == "cuda" else (torch.float16, 0.003)  # the interpreter has no bfloat16
HEADS = (16, 32) if DEVICE.type == "cuda" else (1, 2)
CASES = {
    "real": (GatedDeltaConfig((0,), *HEADS, 128, 128, 4), *HALF),
    "odd": (GatedDeltaConfig((0,), 1, 3, 32, 16, 3), torch.float32, 1e-4),
}
# Each step has decodes (position, source, pending, target) and runs (position, size, source, pending, target).
STEPS = [
    ([(0, 9, 1, 0), (70, 2, 0, 3), (1, 1, 0, 4)], [(0, 1, 9, 0, 1), (1, 69, 1, 0, 2)]),
    ([(1, 0, 1, 0), (71, 3, 1, 3), (71, 5, 0, 6)], [(2, 69, 4, 1, 5)]),
    ([(71, 3, 0, 3), (72, 6, 1, 7)], []),  # the first is rolled back
    ([(72, 3, 1, 3)], []),
]


def recurrence(config, projected, weights):
    conv, decay_rate, dt_bias, norm = (each.double().cpu() for each in weights)
    heads, size = config.value_heads, config.key_heads * config.key_dim
    mixed, z, b, a = projected.double().cpu().split([config.channels, config.output_size, heads, heads], 1)
    mixed = F.conv1d(F.pad(mixed.T, (len(conv) - 1, 0)), conv.T[:, None], groups=config.channels).T
    q, k, v = F.silu(mixed).split([size, size, config.output_size], 1)
    q, k = (F.normalize(x.unflatten(1, (-1, config.key_dim)), dim=2) for x in (q, k))
    q, k = (x.repeat_interleave(heads // config.key_heads, 1) for x in (q, k))
    decay, v = (-decay_rate * F.softplus(a + dt_bias)).exp(), v.unflatten(1, (heads, -1))
    state, outputs = torch.zeros(heads, config.key_dim, config.value_dim).double(), []
    for t in range(len(q)):
        state *= decay[t, :, None, None]
        state += k[t, :, :, None] * b[t, :, None, None].sigmoid() * (v[t, :, None] - k[t, :, None] @ state)
        outputs.append((q[t, :, None] @ state)[:, 0] * config.key_dim**-0.5)
    return F.rms_norm(torch.stack(outputs), norm.shape, norm, 1e-6).flatten(1) * F.silu(z)


@pytest.mark.parametrize("implementation", ["reference", pytest.param("triton", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_any_mix_of_runs_and_decodes_follows_the_recurrence(name, implementation):
    """Tokens are alike, which makes a block's system far from diagonal. Unwritten states hold NaN."""
    (config, dtype, tolerance), heads = CASES[name], CASES[name][0].value_heads
    torch.manual_seed(0)
    projected = (torch.randn(73, config.projected) + 2 * torch.randn(config.projected)).to(DEVICE, dtype)
    parts = torch.randn(config.conv_width, config.channels), torch.logspace(-3, 0.5, heads), torch.randn(heads)
    weights = GatedDeltaWeights(*(each.to(DEVICE) for each in (*parts, torch.randn(config.value_dim))))
    expected, model = recurrence(config, projected, weights), SimpleNamespace(recurrent=config, norm_eps=1e-6)
    pools = [empty_pool(config, 10, DEVICE, dtype)]
    for part in pools[0]:
        part.fill_(torch.nan)
    for decodes, runs in STEPS:
        positions, table = [position for position, *_ in decodes], []
        for position, size, *slots in runs:
            table.append((len(positions), size, *slots))
            positions += range(position, position + size)
        plan = StatePlan(np.array(table, np.int32).reshape(-1, 5), np.array(decodes, np.int32)[:, 1:])
        if implementation == "reference":
            layer = ReferenceGatedDelta(SimpleNamespace(states=plan, positions=np.array(positions)), model, pools)
            out = layer(0, projected[positions], weights)
        else:
            need_module("triton")
            from scaffolding.workers.engine.runner.cuda.kernels.gated_delta.layer import TritonGatedDelta

            layer = TritonGatedDelta(model, pools, SchedulerConfig(100, 100, 4, 100))
            layer.write(plan, torch.from_numpy)
            on_device = torch.tensor(positions, dtype=torch.int32, device=DEVICE)
            out = layer(0, projected[positions], weights, on_device, prefills=bool(runs))
        errors = (out.cpu() - expected[positions]).norm(dim=1) / expected[positions].norm(dim=1)
        assert errors.max() < tolerance
