"""Time the quantized linear layers against cuBLAS in bfloat16, on an 8B layer's four products.

A line gives the microseconds of each product and their sum, for one format, number of tokens and `Launch`. The default
launch has a star. The fastest belong in the tables of runner/cuda/kernels/quantized/linear.py.
"""

import argparse
import statistics
import time
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from triton.runtime.errors import OutOfResources

from scaffolding.workers.engine.models.quantization.packing import pack
from scaffolding.workers.engine.models.quantization.weight import QuantizedWeight
from scaffolding.workers.engine.runner.cuda.kernels.quantized.activations import can_quantize
from scaffolding.workers.engine.runner.cuda.kernels.quantized.linear import Launch, add_up, default_launch, product

SHAPES = {"qkv": (6144, 4096), "out": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}
GROUPS = {"fp8": 128, "int4": 128, "mxfp4": 32, "nvfp4": 16}
COLD_BYTES = 200 * 10**6  # a timing cycles through this many bytes of weights, so that none stays in the L2 cache


def launches(tokens, fp8):
    """Only the tile, the warps and the stages need a compilation each."""
    if tokens <= 32:
        tiles = [(64, 4, 4), (64, 4, 6), (128, 4, 4), (128, 8, 4)] if tokens == 16 else [(64, 4, 4), (128, 4, 4)]
        widening = [Launch(tokens, *tile, programs) for tile in tiles for programs in (2, 4, 6)]
        return widening + [Launch(tokens, 64, 4, 4, 4, fp8=True)] * fp8
    if fp8:
        tiles = [(64, 128, 4, 4), (128, 128, 8, 4), (128, 64, 4, 4)]
        return [None, Launch(64, 128, 4, 3, 2), *(Launch(*tile, n, fp8=True) for tile in tiles for n in (1, 2))]
    return [None, *(Launch(*tile, n) for tile in [(64, 128, 4, 3), (128, 128, 8, 3)] for n in (1, 2, 3))]


def random_weight(kind, outputs, inputs):
    codes = torch.randint(256 if kind == "fp8" else 16, (outputs, inputs), dtype=torch.uint8) & 0xBF  # no NaN
    scales = torch.full((outputs, inputs // GROUPS[kind]), 2.0**-6)
    zeros = torch.full_like(scales, 8, dtype=torch.uint8) if kind == "int4" else None
    return QuantizedWeight(kind, torch.bfloat16, codes, scales, GROUPS[kind], zeros, fp8_activations=kind == "fp8")


def microseconds(multiply, x, copies):
    """The median time of one product, in a CUDA graph that goes through all the copies of its weight."""
    multiply(x, copies[0])
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for weight in copies:
        multiply(x, weight)
    graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(7)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return 1000 * statistics.median(start.elapsed_time(end) for start, end in pairwise(events)) / len(copies)


def quantized(launch, x, weight):
    """The MLP's partial sums are added up by kernels that run anyway, so only attention's products pay for that."""
    partial_sums = product(x, weight, None, launch)
    in_attention = (weight.rows, x.shape[1]) in (SHAPES["qkv"], SHAPES["out"])
    return add_up(partial_sums, x.dtype) if in_attention else partial_sums


def main(kinds, sizes, seconds):
    deadline = time.monotonic() + seconds
    plain, packed, widened = [], {kind: [] for kind in kinds}, {}
    for shape in SHAPES.values():
        weight = torch.randn(shape, dtype=torch.bfloat16)
        plain.append([weight.clone() for _ in range(1 + COLD_BYTES // weight.nbytes)])
        for kind in kinds:
            first = pack(weight := random_weight(kind, *shape))
            count = 1 + COLD_BYTES // first.nbytes
            packed[kind].append([replace(first, codes=first.codes.clone()) for _ in range(count)])
            widened[kind] = weight.widen()  # the last shape's, to check each launch with

    def report(label, times, note=""):
        print(f"{label:<32}", *(f"{each:8.1f}" for each in (*times, sum(times))), note, flush=True)

    print(f"{torch.cuda.get_device_name()}; a launch is {', '.join(Launch._fields)}")
    print(" " * 32, *(f"{name:>8}" for name in (*SHAPES, "sum")))
    for tokens in sizes:
        torch.cuda.empty_cache()  # only this frees the memory of the earlier graphs
        xs = [torch.randn(tokens, inputs, dtype=torch.bfloat16) for _, inputs in SHAPES.values()]
        report(f"bfloat16 {tokens}", base := [microseconds(F.linear, *each) for each in zip(xs, plain, strict=True)])
        for kind, weights in packed.items():
            last, expected = weights[-1][0], F.linear(xs[-1], widened[kind]).float()
            default = default_launch(xs[-1], last)
            for launch in dict.fromkeys([default, *launches(tokens, can_quantize(xs[-1], last))]):
                if launch != default and time.monotonic() > deadline:
                    continue
                try:
                    error = (product(xs[-1], last, None, launch).float().sum(0) - expected).norm() / expected.norm()
                except OutOfResources:
                    continue
                times = [microseconds(partial(quantized, launch), *each) for each in zip(xs, weights, strict=True)]
                label = " ".join(str(int(each)) for each in launch) if launch else "cuBLAS"
                note = f"{sum(base) / sum(times):.2f}x, error {error:.4f}{' *' * (launch == default)}"
                report(f"{kind} {tokens}: {label}", times, note)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=GROUPS, default=["fp8", "int4"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[16, 32, 64, 256, 512, 4096])
    parser.add_argument("--seconds", type=float, default=600, help="after which only the default launches are timed")
    arguments = parser.parse_args()
    with torch.device("cuda"), torch.cuda.stream(torch.cuda.Stream()):
        main(arguments.kinds, arguments.tokens, arguments.seconds)
