"""Finds the attention tiles whose slots are contiguous, as a prompt's usually are. TMA can load those directly."""

import triton
import triton.language as tl
from torch import Tensor

from scaffolding.workers.engine.runner.cuda.attention_plan import FIELDS
from scaffolding.workers.engine.scheduler.radix_cache import SCRATCH_SLOT

NO_RUN = tl.constexpr(SCRATCH_SLOT)  # no sequence has this slot
_FIELDS = tl.constexpr(FIELDS)
_PROGRAMS, _BLOCK = 256, 2048


def find_runs(
    table: Tensor, rows: Tensor, tiles: Tensor, tile_count: Tensor, out: Tensor, *, group: int, shortest: int
) -> None:
    """Write each tile's first slot to `out`, or `NO_RUN` if its slots have a gap or are fewer than `shortest`."""
    _find_runs[(min(_PROGRAMS, len(rows) * group),)](
        table, rows, tiles, tile_count, out, table.shape[1], group, shortest, _BLOCK
    )


@triton.jit
def _find_runs(
    table: tl.tensor, rows: tl.tensor, tiles: tl.tensor, tile_count: tl.tensor, out: tl.tensor,
    CONTEXT: tl.constexpr, G: tl.constexpr, SHORTEST: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    for index in range(tl.program_id(0), tl.load(tile_count), tl.num_programs(0)):
        tile = tiles + index * _FIELDS
        start, stop = tl.load(tile + 2), tl.load(tile + 3)
        slots = table + tl.load(rows + tl.load(tile) // G).to(tl.int64) * CONTEXT
        first, gaps = tl.load(slots + start), tl.zeros([BLOCK], tl.int32)
        for at in range(start, stop, BLOCK):
            position = tl.minimum(at + tl.arange(0, BLOCK), stop - 1)
            gaps |= (tl.load(slots + position) != first + position - start).to(tl.int32)
        tl.store(out + index, tl.where((stop - start >= SHORTEST) & (tl.max(gaps) == 0), first, NO_RUN))
