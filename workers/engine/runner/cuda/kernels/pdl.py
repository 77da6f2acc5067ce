"""Hopper features: programmatic dependent launch (PDL), and checks for the tensor memory accelerator (TMA)."""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def _since_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


@cache
def hopper_sm_count(device: torch.device) -> int:
    """The number of SMs, which is one wave of our fused GEMMs. It is 0 on other GPUs, which they are not tuned for."""
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return gpu.multi_processor_count if gpu and gpu.major == 9 else 0


def has_tma(device: torch.device) -> bool:
    """Whether tensor descriptors are served by TMA. Triton's interpreter emulates them, so this is true on a CPU."""
    return device.type != "cuda" or _since_hopper(device)


def pdl_options(device: torch.device) -> dict[str, bool]:
    """Launch options for a kernel that calls `pdl_wait(USE_PDL)`, so that it starts while the previous one is ending.

    That saves a microsecond or two. A step has about 300 kernels, and at a small batch most of them take little longer.
    """
    return {"USE_PDL": True, "launch_pdl": True} if _since_hopper(device) else {"USE_PDL": False}


@triton.jit
def pdl_wait(USE_PDL: tl.constexpr) -> None:
    """Wait for the previous kernel's results, and let the next kernel start launching."""
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()
