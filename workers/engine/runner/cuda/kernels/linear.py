"""Linear layers on cuBLAS. The fused kernels in swiglu.py and qkv_rope.py replace some of them on Hopper."""

import torch
import torch.nn.functional as F
from torch import Tensor

_MAX_SPLIT_TOKENS = 768  # with more tokens, a GEMM has enough tiles to fill the GPU without a split


class CublasLinear:
    """A `Linear` whose weight stays visible, so that fused kernels can use it."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias
        outputs, inputs = weight.shape
        narrows = bias is None and inputs >= 2 * outputs and inputs % 32 == 0
        self._halves = weight.view(outputs, 2, -1).permute(1, 2, 0) if narrows else None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def split_k(self, x: Tensor) -> Tensor:
        """Returns partial sums [1 or 2, T, outputs], which the next kernel adds up.

        A GEMM with many inputs and few outputs has too few tiles to fill a GPU. Splitting its inputs in two doubles the
        tiles, and saves up to a quarter of the time.
        """
        if self._halves is None or len(x) > _MAX_SPLIT_TOKENS:
            return self(x)[None]
        return torch.bmm(x.view(len(x), 2, -1).transpose(0, 1), self._halves)
