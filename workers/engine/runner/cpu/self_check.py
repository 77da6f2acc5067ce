"""Checks the C kernels against the reference runner when a process first loads them.

They are compiled on the user's machine, so no test has covered this compiler on this processor.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from scaffolding.types.sampling import Sampling
from scaffolding.workers.common.text.token_array import token_array
from scaffolding.workers.engine.models.config import AttentionSpec, ModelConfig, Rope
from scaffolding.workers.engine.runner.cpu.bindings import DTYPES, CpuKernels
from scaffolding.workers.engine.runner.cpu.compiler import KernelsUnavailable, load_library
from scaffolding.workers.engine.runner.cpu.ops import CpuOps
from scaffolding.workers.engine.runner.kv_cache import KVCache
from scaffolding.workers.engine.runner.reference.ops import ReferenceOps
from scaffolding.workers.engine.runner.reference.sampling import sample
from scaffolding.workers.engine.scheduler.batch import ForwardBatch
from scaffolding.workers.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from scaffolding.workers.engine.scheduler.sequence import Sequence

# No size is a multiple of the vector width, so the kernels' tail handling is exercised.
_CONFIG = ModelConfig(
    hidden_size=50,
    intermediate_size=21,
    num_heads=6,
    num_kv_heads=2,
    head_dim=38,
    vocab_size=300,
    context=64,
    norm_eps=1e-5,
    attention_specs=(AttentionSpec(0.16), AttentionSpec(0.2, window=40, softcap=2.0, v_norm=True)),
    ropes=(Rope(0.7 ** torch.arange(19, dtype=torch.float32)),),
    num_parameters=0,
)
# With heads of whole vectors, attention reads a float32 cache in place, which is another code path.
_ALIGNED = replace(_CONFIG, head_dim=32, ropes=(Rope(_CONFIG.ropes[0].frequencies[:16]),))
_SIZES = SchedulerConfig(cache_tokens=128, context=64, max_batch=8, prefill_tokens=64)
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.06}


@cache
def checked_kernels() -> CpuKernels:
    """The kernels, once they have passed. Raises `KernelsUnavailable` if they cannot be built or compute wrongly."""
    kernels = CpuKernels(load_library())
    for config, dtype in product((_CONFIG, _ALIGNED), DTYPES):
        for name, ours, expected in _trials(kernels, config, dtype):
            if not torch.allclose(ours.float(), expected.float(), rtol=_TOLERANCES[dtype], atol=_TOLERANCES[dtype]):
                raise KernelsUnavailable(f"the CPU kernel for {name} gave a wrong result in {dtype}")
    return kernels


def _trials(kernels: CpuKernels, config: ModelConfig, dtype: torch.dtype) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yields each kernel's name, its result, and the reference result."""
    generator = torch.Generator().manual_seed(0)

    def random(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=torch.float32).bfloat16().to(dtype)

    step = _step()
    kv_cache, other = (KVCache(config, _SIZES, torch.device("cpu"), dtype) for _ in range(2))
    tokens, rows, positions, slots = map(torch.from_numpy, (step.tokens, step.rows, step.positions, step.slots))
    for each in kv_cache, other:
        for row, prefix in step.new_rows:
            each.table[row, : len(prefix)] = torch.from_numpy(prefix)
        each.prepare_inputs(tokens, rows, positions, slots)
    ours = CpuOps(kernels, step, config, kv_cache, positions)
    plain = ReferenceOps(step, config, other, positions, slots, torch.from_numpy)

    (x, update), norm_weight = random(2, len(tokens), config.hidden_size), random(config.hidden_size).float()
    yield (
        "the norm",
        ours.add_rms_norm(x.clone(), update, norm_weight),
        plain.add_rms_norm(x.clone(), update, norm_weight),
    )
    gate_up = random(len(tokens), 2 * config.intermediate_size)
    yield "the activation", ours.act_and_mul(gate_up), plain.act_and_mul(gate_up)
    weight, bias = random(37, config.hidden_size), random(37)
    yield "products", kernels.product(weight, bias)(x), F.linear(x.float(), weight.float(), bias.float())

    q_norm, k_norm = random(2, config.head_dim).float().tanh()
    for layer in range(config.num_layers):
        qkv = random(len(tokens), (config.num_heads + 2 * config.num_kv_heads) * config.head_dim)
        for sinks in None, 3 + random(config.num_heads).float():
            weights = q_norm, k_norm, sinks
            yield "attention", ours.attend(layer, qkv.clone(), *weights), plain.attend(layer, qkv, *weights)

    temperature_top_p_min_p = torch.tensor([[0, 1, 0], [1, 1, 0], [0.7, 0.5, 0], [2, 1, 0.3]], dtype=torch.float32)
    draws = (
        random(4, config.vocab_size),
        torch.zeros(4, dtype=torch.float32),
        temperature_top_p_min_p,
        np.arange(4),
        step.positions[:4],
    )
    yield "top-k", kernels.kth_highest(draws[0], 20), draws[0].topk(20).values[:, -1]
    yield "sampling", kernels.sample(*draws) == sample(*draws), torch.tensor(True)


def _step() -> ForwardBatch:
    """A step with a prompt's prefill and the first decodes of the samples that share it."""
    scheduler = Scheduler(_SIZES)
    for last in range(_SIZES.max_batch):
        scheduler.add(Sequence(token_array([0] * 42 + [last] * 3), _SIZES.context, Sampling(), seed=0, turn_start=0))
    step = scheduler.schedule()
    assert step is not None
    return step
