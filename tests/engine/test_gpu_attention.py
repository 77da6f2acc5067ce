"""The Triton attention by itself, on ranges too long for a whole model in the interpreter, against float64."""

import numpy as np
import pytest
import torch

from scaffolding.workers.engine.architecture import Architecture, Pattern, Rope
from scaffolding.workers.engine.batcher import Sizes
from scaffolding.workers.engine.memory import Memory

from support import need_module

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton", "ignore::RuntimeWarning:numpy")

LENGTH, SIZE = 1000, 16


@pytest.mark.parametrize("outlier", [0, 50, 500], ids=["plain", "far above the reference", "overflowing"])
def test_a_long_range_whose_first_key_stands_out(outlier):
    need_module("triton")
    from scaffolding.workers.engine.gpu.attention import Attention, Work
    from scaffolding.workers.engine.gpu.tiles import WHOLE

    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    shape = Architecture(SIZE, SIZE, 1, 1, SIZE, 2, LENGTH, (Pattern(0.25),), (Rope(torch.zeros(SIZE // 2)),), 0)
    memory = Memory(shape, Sizes(LENGTH, LENGTH, 4, 4), device, torch.float32)
    slots = memory.table[0] = torch.randperm(LENGTH, device=device) + 1
    qkv, k, v = torch.randn(4, 3 * SIZE, device=device), memory.keys[0, :, 0], memory.values[0, :, 0]
    k.normal_(), v.normal_()
    k[slots[0]] = qkv[1, :SIZE] * outlier / (0.25 * qkv[1, :SIZE].square().sum())  # its score with the second query

    positions = np.arange(LENGTH - 4, LENGTH)
    columns = [positions, [0] * 4, [0] * 4, [0] * 4, [-1] * 4, [0] * 4, [1], [0, 4, 0, LENGTH, WHOLE]]
    work = Work(*(torch.tensor(column, dtype=torch.int32, device=device) for column in columns))
    for query, out, position in zip(qkv[:, :SIZE], Attention(shape, memory, 4)(qkv, 0, work), positions, strict=True):
        seen = slots[: position + 1]
        expected = (0.25 * k[seen].double() @ query.double()).softmax(0) @ v[seen].double()
        torch.testing.assert_close(out, expected.float(), atol=1e-4, rtol=0)
