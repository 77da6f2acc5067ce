"""The C kernels by themselves, at each vector width, against float64."""

import dataclasses
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from scaffolding import Sampling
from scaffolding.workers.common.text.token_array import token_array
from scaffolding.workers.engine.models.config import AttentionSpec, Rope
from scaffolding.workers.engine.runner.cpu import compiler, self_check
from scaffolding.workers.engine.runner.cpu.bindings import CpuKernels
from scaffolding.workers.engine.runner.cpu.ops import CpuOps
from scaffolding.workers.engine.runner.kv_cache import KVCache
from scaffolding.workers.engine.runner.reference.sampling import sample
from scaffolding.workers.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from scaffolding.workers.engine.scheduler.sequence import Sequence


@cache
def built_for(lanes):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("CC", f"gcc -DLANES={lanes}")
        return CpuKernels(compiler.load_library())


@pytest.fixture(params=[pytest.param(4, marks=pytest.mark.slow), 8, pytest.param(16, marks=pytest.mark.slow)])
def sized(request, kernels):
    """The kernels at each vector width. The compiler builds one that the processor lacks from narrower vectors."""
    built = built_for(request.param)
    assert built.lanes == request.param
    torch.manual_seed(0)
    return built


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (17, 3), (64, 64), (203, 129)])
def test_products(sized, outputs, inputs):
    weight, bias = torch.randn(outputs, inputs).bfloat16().float(), torch.randn(outputs)
    for rows in [*range(1, 15), 97, 200]:
        x, added = torch.randn(rows, inputs), bias if rows % 2 else None
        expected = x.double() @ weight.double().T + (0 if added is None else added)
        torch.testing.assert_close(sized.product(weight, added)(x), expected.float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 2), (17, 6), (64, 64), (203, 130)])
def test_products_in_bfloat16_are_rounded_once(sized, outputs, inputs):
    weight, bias = torch.randn(outputs, inputs).bfloat16(), torch.randn(outputs).bfloat16()
    for rows in [*range(1, 15), 97, 200]:
        x, added = torch.randn(rows, inputs).bfloat16(), bias if rows % 2 else None
        expected = x.double() @ weight.double().T + (0 if added is None else added)
        torch.testing.assert_close(sized.product(weight, added)(x).double(), expected, atol=1e-4, rtol=2**-8)


@pytest.mark.parametrize(("inputs", "amx"), [(32, False), (33, False), (32, True)], ids=["ours", "odd", "AMX"])
def test_a_bfloat16_weight_gets_a_product_that_suits_it(kernels, inputs, amx, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    weight = torch.randn(40, inputs).bfloat16()
    assert torch.equal(kernels.linear(weight)(torch.eye(inputs).bfloat16()), weight.T)


def test_weights_that_need_float32_keep_it(kernels):
    weight = torch.full((32, 32), 1 + 2**-20)
    assert torch.equal(kernels.linear(weight)(torch.eye(32)), weight)


def steps_of(prompts, kv_cache, sizes):
    """Until every sequence has decoded twice. Each step's slots are in the table."""
    scheduler = Scheduler(sizes)
    for prompt in prompts:
        scheduler.add(Sequence(token_array(prompt), len(prompt) + 50, Sampling(), seed=0, turn_start=0))
    for _ in range(sum(map(len, prompts))):
        last = not scheduler.waiting
        step = scheduler.schedule()
        for row, slots in step.new_rows:
            kv_cache.table[row, : len(slots)] = torch.from_numpy(slots)
        kv_cache.prepare_inputs(*map(torch.from_numpy, (step.tokens, step.rows, step.positions, step.slots)))
        yield step
        if last:
            return


@pytest.mark.parametrize(
    ("group", "size", "window", "cap"), [(1, 6, None, None), (3, 64, None, None), (7, 20, None, 3.0), (2, 8, 100, None)]
)
@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 0), (torch.bfloat16, 2**-8)])
def test_attention_over_a_tree(sized, group, size, window, cap, dtype, rtol, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    attention = {"attention_specs": (AttentionSpec(size**-0.5, window, cap),), "ropes": (Rope(torch.zeros(size // 2)),)}
    config = dataclasses.replace(self_check._CONFIG, num_heads=2 * group, head_dim=size, **attention)
    sizes = SchedulerConfig(cache_tokens=4000, context=1200, max_batch=40, prefill_tokens=250)
    kv_cache = KVCache(config, sizes, torch.device("cpu"), dtype)
    (keys,), (values,) = kv_cache.keys, kv_cache.values
    keys[:] = values[:] = torch.nan  # reading a slot that is not ours shows
    trunk = [0] * 1033  # long enough to be cut in two
    prompts = [trunk + [1] * 70] * 33 + [trunk + [2] * 67] * 4 + [trunk[:65], [3] * 130, [4]]
    for step in steps_of(prompts, kv_cache, sizes):
        qkv = torch.randn(len(step.tokens), config.num_heads + 4, size).to(dtype) * 2
        out = CpuOps(sized, step, config, kv_cache, None).attend(0, qkv.flatten(1).clone())
        assert torch.equal(torch.cat([keys[step.slots], values[step.slots]], 1), qkv[:, -4:])
        for token in [*range(len(step.decode_batch.sequences)), *range(len(qkv) - 1, 0, -13)]:
            slots = kv_cache.table[step.rows[token], : step.positions[token] + 1][-(window or 0) :]
            k, v = (each[slots].double().transpose(0, 1) for each in (keys, values))
            scores = qkv[token, :-4].double().view(2, group, size) @ k.mT / size**0.5
            expected = (cap * (scores / cap).tanh() if cap else scores).softmax(2) @ v
            # Under a window, torch does the chunks, and rounds their weights too.
            rough = window and dtype == torch.bfloat16 and token >= len(step.decode_batch.sequences)
            torch.testing.assert_close(out[token].double(), expected.flatten(), atol=0.02 if rough else 1e-4, rtol=rtol)
    assert max(span.size for span in step.decode_batch.shared) == 38


@pytest.mark.parametrize("amx", [False, True])
def test_the_kernels_pass_their_check_with_and_without_matrix_units(kernels, amx, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    assert self_check.checked_kernels.__wrapped__().lanes == kernels.lanes


@pytest.mark.parametrize("gelu", [False, True])
@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 2e-6), (torch.bfloat16, 2**-8)])
def test_the_activation_at_every_scale(sized, dtype, rtol, gelu):
    gate = torch.cat([torch.linspace(-80, 80, 999), torch.tensor([-1e30, -100, 0, 100, 1e30, torch.nan])]).to(dtype)
    config = dataclasses.replace(self_check._CONFIG, intermediate_size=len(gate), gelu=gelu)
    kv_cache = KVCache(config, self_check._SIZES, torch.device("cpu"), dtype)
    ops = CpuOps(sized, next(steps_of([[0]], kv_cache, self_check._SIZES)), config, kv_cache, None)
    out = ops.act_and_mul(torch.cat([gate, torch.full_like(gate, 3)])[None])[0]
    expected = F.gelu(gate.double(), approximate="tanh") if gelu else F.silu(gate.double())
    torch.testing.assert_close(out.double(), 3 * expected, rtol=rtol, atol=1e-7 if gelu else 1e-36, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_seed_draws_the_same_token_as_in_plain_torch(sized, dtype):
    rows = 200
    logits = (torch.randn(rows, 1003) * 3 - 20).to(dtype)  # all below the zeros that pad a vector
    temperature_top_p_min_p = torch.tensor([[0, 1, 0], [1, 1, 0], [0.8, 0.6, 0], [1.5, 0.9, 0.1]]).repeat(rows // 4, 1)
    for top_k_thresholds in None, logits.topk(50).values.amin(1).float():
        draws = (
            logits,
            top_k_thresholds,
            temperature_top_p_min_p,
            np.arange(rows) - 2**62,
            np.arange(rows, dtype=np.int32),
        )
        assert sized.sample(*draws).tolist() == sample(*draws).tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_kth_highest_logit(sized, dtype):
    logits = (torch.randn(5, 1003) * 3 - 20).to(dtype)  # all below the zeros that pad a vector
    logits[1], logits[2], logits[3, 7:] = logits[1].sort().values, logits[2].round(), -torch.inf
    for k in 1, 2, 7, 8, 50, 1002:
        assert torch.equal(sized.kth_highest(logits, k), logits.sort(descending=True).values[:, k - 1].float())
