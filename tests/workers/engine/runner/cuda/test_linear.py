"""The GEMMs with fused epilogues. A model uses them only on Hopper, so here they are called directly."""

import pytest
import torch
import torch.nn.functional as F

from scaffolding.workers.engine.models.config import AttentionSpec, ModelConfig, Rope
from scaffolding.workers.engine.runner.kv_cache import KVCache
from scaffolding.workers.engine.scheduler.scheduler import SchedulerConfig

from tests.support import need_module
from tests.support.models import assert_matches, complete, random_ids, save_random, small_config

need_module("triton")
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
pytestmark = [
    pytest.mark.skipif(ON_GPU and torch.cuda.get_device_capability()[0] != 9, reason="the kernels are Hopper's"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"),
]
each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16] if ON_GPU else [torch.float16])


def random_product(tokens, inputs, outputs, dtype):
    torch.manual_seed(0)
    return torch.randn(tokens, inputs).to(DEVICE, dtype), (torch.randn(outputs, inputs) / inputs**0.5).to(DEVICE, dtype)


@each_dtype
@pytest.mark.parametrize("gelu", [False, True])
@pytest.mark.parametrize(
    ("tokens", "hidden", "inner"),
    [(128, 128, 256), (4, 72, 8), (2200 if ON_GPU else 300, 200, 1112)],
    ids=["whole tiles", "less than a tile", "wide and narrow tiles, ragged"],
)
@pytest.mark.slow
def test_the_gated_product_against_float64(tokens, hidden, inner, dtype, gelu):
    from scaffolding.workers.engine.runner.cuda.kernels.swiglu import fused_swiglu

    x, weight = random_product(tokens, hidden, 2 * inner, dtype)
    gate, up = (x.double() @ weight.double().T).chunk(2, 1)
    expected = (F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)) * up
    torch.testing.assert_close(fused_swiglu(x, weight, gelu), expected.to(dtype))


@each_dtype
@pytest.mark.parametrize(("size", "biased", "normed"), [(128, False, False), (128, True, False), (64, True, True)])
def test_the_rotating_product_against_float64(size, biased, normed, dtype):
    from scaffolding.workers.engine.runner.cuda.kernels.linear import CublasLinear
    from scaffolding.workers.engine.runner.cuda.kernels.qkv_rope import project_and_cache

    tokens, hidden, heads, kv_heads, rope = 100, 200, 4, 2, Rope(0.9 ** torch.arange(size // 2))
    config = ModelConfig(hidden, 8, heads, kv_heads, size, 2, 300, (AttentionSpec(1.0),), (rope,), 1e-6)
    kv_cache = KVCache(config, SchedulerConfig(500, 300, 4, tokens), DEVICE, dtype)
    kv_cache.keys[0].zero_(), kv_cache.values[0].zero_()
    x, weight = random_product(tokens, hidden, (heads + 2 * kv_heads) * size, dtype)
    bias, norm_weights = torch.randn(len(weight)).to(x) * biased, torch.randn(2, size).to(DEVICE)
    positions, slots = (torch.randperm(limit)[:tokens].int().to(DEVICE) for limit in (300, 500))
    product, qk_norms = CublasLinear(weight, bias if biased else None), norm_weights if normed else (None, None)
    out = project_and_cache(product, x, 0, *qk_norms, config, kv_cache, positions, slots)

    q, k, v = (x.double() @ weight.double().T + bias).view(tokens, -1, size).split([heads, kv_heads, kv_heads], 1)
    if normed:
        q, k = (
            F.rms_norm(each, [size], norm_weight.double(), 1e-6)
            for each, norm_weight in zip((q, k), norm_weights, strict=True)
        )
    cos, sin = (each[positions, None].double() for each in kv_cache.cos_sin[0])
    q, k = (torch.cat([a * cos - b * sin, b * cos + a * sin], 2) for a, b in (q.chunk(2, 2), k.chunk(2, 2)))
    torch.testing.assert_close(out[:, : heads * size], q.flatten(1).to(dtype))
    for cache, written in (kv_cache.keys[0], k), (kv_cache.values[0], v):
        torch.testing.assert_close(cache, torch.zeros_like(cache).index_put_((slots,), written.to(dtype)))


@pytest.mark.parametrize("runner", ["triton"], indirect=True)
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
@pytest.mark.slow
async def test_a_model_that_takes_them_in_every_step(family, runner, make_worker, tmp_path, monkeypatch):
    for module in "swiglu", "qkv_rope":
        monkeypatch.setattr(f"scaffolding.workers.engine.runner.cuda.kernels.{module}.is_faster", lambda *_: True)
    model, prompt = save_random(tmp_path, small_config(family, head_dim=64)), random_ids(70 if ON_GPU else 20, 1)
    result = await complete(make_worker(tmp_path, dtype="float16"), [prompt], max_tokens=2)
    assert_matches(model, prompt, result.candidates[0], greedy=False, tolerance=0.05)
