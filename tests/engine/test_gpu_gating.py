"""The fused product and activation, which a model takes only for steps far larger than the interpreter can run."""

import pytest
import torch
import torch.nn.functional as F

from support import need_module

ON_GPU = torch.cuda.is_available()
pytestmark = pytest.mark.skipif(ON_GPU and torch.cuda.get_device_capability()[0] != 9, reason="the kernel is Hopper's")


@pytest.mark.parametrize("gelu", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16] if ON_GPU else [torch.float16])
@pytest.mark.parametrize(
    ("tokens", "hidden", "inner"), [(128, 128, 256), (4, 72, 8), (2200 if ON_GPU else 300, 200, 1112)]
)
def test_whole_and_ragged_tiles_against_float64(tokens, hidden, inner, dtype, gelu):
    need_module("triton")
    from scaffolding.workers.engine.gpu.gating import gated_product

    torch.manual_seed(0)
    device = "cuda" if ON_GPU else "cpu"
    x = torch.randn(tokens, hidden).to(device, dtype)
    weight = (torch.randn(2 * inner, hidden) * hidden**-0.5).to(device, dtype)
    gate, up = (x.double() @ weight.double().T).chunk(2, 1)
    expected = (F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)) * up
    torch.testing.assert_close(gated_product(x, weight, gelu), expected.to(dtype))
