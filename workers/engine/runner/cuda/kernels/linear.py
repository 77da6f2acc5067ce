"""Matrix products by cuBLAS. `gating.py` and `projecting.py` take the place of some."""

import torch
import torch.nn.functional as F
from torch import Tensor

_MOST_TOKENS = 768  # with more, a product has enough tiles for the whole GPU as it is


class CublasLinear:
    """A `Linear`."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias
        outputs, inputs = weight.shape
        narrows = bias is None and inputs >= 2 * outputs and inputs % 32 == 0
        self._halves = weight.view(outputs, 2, -1).permute(1, 2, 0) if narrows else None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def split_k(self, x: Tensor) -> Tensor:
        """[1 or 2, T, outputs], to be added up by the next kernel.

        A product with many inputs and few outputs has too few tiles to fill a GPU. Each half of its inputs as a product
        of its own doubles them, and takes up to a quarter less time.
        """
        if self._halves is None or len(x) > _MOST_TOKENS:
            return self(x)[None]
        return torch.bmm(x.view(len(x), 2, -1).transpose(0, 1), self._halves)
