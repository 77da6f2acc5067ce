"""ctypes bindings for the C kernels. The C code checks nothing, so every tensor must be contiguous and on the CPU."""

import ctypes
from ctypes import c_bool, c_float, c_long, c_void_p

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from scaffolding.workers.engine.models.linear import Linear, linear
from scaffolding.workers.engine.scheduler.radix_cache import Ints

DTYPES = (torch.float32, torch.bfloat16)

# The argument types of each kernel. Each also takes the number of threads as its last argument.
_SIGNATURES: dict[str, list[type]] = {
    "product": [*[c_void_p] * 4, *[c_long] * 3, c_bool],
    "add_rms_norm": [*[c_void_p] * 4, c_long, c_long, c_float, c_bool],
    "act_and_mul": [c_void_p, c_void_p, c_long, c_long, c_bool, c_bool],
    "rotate_and_cache": [*[c_void_p] * 6, c_float],
    "attend": [c_void_p] * 6,
    "top_k": [c_void_p, c_void_p, *[c_long] * 3, c_bool],
    "sample": [*[c_void_p] * 7, c_long, c_long, c_bool],
}


def address(tensor: Tensor | None) -> int | None:
    if tensor is None:
        return None
    assert tensor.is_contiguous()
    return tensor.data_ptr()


class CpuKernels:
    """The loaded library, with wrappers for the kernels that need no step's metadata. ops.py calls the others."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library
        for name, arguments in _SIGNATURES.items():
            function = getattr(library, name)
            function.argtypes, function.restype = [*arguments, c_long], None
        self.lanes: int = library.lanes()  # float32 values in one SIMD vector

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """A `LinearMethod`: our GEMM for bfloat16 checkpoints on AVX2 or wider, and torch's libraries otherwise."""
        return self.product(weight, bias) if self.lanes >= 8 and _suits_our_product(weight) else linear(weight, bias)

    def product(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """Pack a weight for the GEMM in csrc/linear.c.

        Torch aligns the panels to 64 bytes, as the kernel's loads need.
        """
        (outputs, inputs), dtype, bf16 = weight.shape, weight.dtype, is_bf16(weight)
        padded = F.pad(weight.bfloat16(), (0, 0, 0, -outputs % (2 * self.lanes)))
        if bf16:
            panels = padded.view(-1, 2 * self.lanes, inputs // 2, 2).transpose(1, 2).contiguous()
        else:
            panels = padded.view(-1, 2, self.lanes, inputs).permute(0, 3, 2, 1).contiguous()
        product = self.library.product

        def multiply(x: Tensor) -> Tensor:
            rows, width = x.shape
            assert width == inputs and x.dtype is dtype
            out = x.new_empty((rows, outputs))
            tensors = out.data_ptr(), address(x), panels.data_ptr(), address(bias)
            product(*tensors, rows, inputs, outputs, bf16, torch.get_num_threads())
            return out

        return multiply

    def kth_highest(self, logits: Tensor, k: int) -> Tensor:
        heaps = torch.full((len(logits), k), -torch.inf, dtype=torch.float32)
        self.library.top_k(*map(address, (heaps, logits)), *logits.shape, k, is_bf16(logits), torch.get_num_threads())
        return heaps[:, 0]

    def sample(
        self,
        logits: Tensor,
        top_k_thresholds: Tensor | None,
        temperature_top_p_min_p: Tensor,
        seeds: NDArray[np.int64],
        positions: Ints,
    ) -> Tensor:
        """Like `reference.sampling.sample`, with the same random numbers."""
        rows, vocab = logits.shape
        count = min(torch.get_num_threads(), rows)
        tokens, scratch = torch.empty(rows, dtype=torch.int32), torch.empty((count, vocab), dtype=torch.float32)
        # The thresholds were made in torch's default dtype, which a user may have changed.
        top_k_thresholds = None if top_k_thresholds is None else top_k_thresholds.float()
        tensors = (
            tokens,
            logits,
            top_k_thresholds,
            temperature_top_p_min_p,
            torch.from_numpy(seeds),
            torch.from_numpy(positions),
            scratch,
        )
        self.library.sample(*map(address, tensors), rows, vocab, is_bf16(logits), count)
        return tokens


def _suits_our_product(weight: Tensor) -> bool:
    if is_bf16(weight):
        return not has_amx() and weight.shape[1] % 2 == 0
    return weight.dtype is torch.float32 and torch.equal(weight.bfloat16().float(), weight)


def is_bf16(tensor: Tensor) -> bool:
    return tensor.dtype is torch.bfloat16


def has_amx() -> bool:
    """Whether the CPU has Intel AMX, with which torch multiplies bfloat16 several times faster than vector code can."""
    return bool(getattr(torch.cpu, "_is_amx_tile_supported", lambda: False)())
