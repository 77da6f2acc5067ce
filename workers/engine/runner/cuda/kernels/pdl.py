"""What kernels can use on a Hopper GPU or a newer one."""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def _since_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


@cache
def hopper_programs(device: torch.device) -> int:
    """A wave of our matrix products, each of which fills a multiprocessor. 0 on devices that they are not tuned for."""
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return gpu.multi_processor_count if gpu and gpu.major == 9 else 0


def copies_in_bulk(device: torch.device) -> bool:
    """Whether a copy engine serves tensor descriptors, and leaves the threads to compute. The interpreter has them."""
    return device.type != "cuda" or _since_hopper(device)


def overlapped(device: torch.device) -> dict[str, bool]:
    """Launch options for a kernel that calls `follow(EARLY)`, to start while the one before it is still ending.

    That saves a microsecond or two. A step has some 300 kernels, and at a small batch most take little longer.
    """
    return {"EARLY": True, "launch_pdl": True} if _since_hopper(device) else {"EARLY": False}


@triton.jit
def follow(EARLY: tl.constexpr) -> None:
    """Wait for the results of the kernel before, and let the next one get ready."""
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
