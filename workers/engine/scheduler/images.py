"""Where a sequence's images stand among its tokens, and among those of a step.

In `Sequence.tokens`, all tokens of an image are one negative id that stands for its content. So the radix cache shares
a prefix exactly when its images are the same, and needs no other key.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from scaffolding.workers.engine.scheduler.radix_cache import Ints


class PlacedImage(NamedTuple):
    """One image of a prompt, with its N tokens. A sequence keeps it, since any prefill chunk may be computed again."""

    positions: Ints  # [N], ascending; text tokens may lie between an image's tiles
    embeddings: Any  # a host tensor [N, E]
    placeholder: int  # the model's id for an image token, which the penalties see
    # With multimodal RoPE (M-RoPE), a token has a position on each of three axes, and an image takes up fewer positions
    # than it has tokens. Text after it then rotates by its position plus `rope_shift`, which is not positive.
    rope_positions: Ints | None  # [N, 3]: time, row and column
    rope_shift: int


class ImagePlan(NamedTuple):
    """What images change in a step that has N image tokens, where N may be 0."""

    indices: Ints  # [N] among the step's tokens
    embeddings: list[Any]  # host tensors that make up [N, E]
    rope_positions: Ints  # [N, 3], or [0, 3] without M-RoPE
    # [T], added to a token's position to give its row of the RoPE tables. Past the context, these have a row for each
    # image token of the step.
    rope_shifts: Ints


def plan_images(
    tokens: Ints, positions: Ints, decode_shifts: Ints | None,
    chunks: Iterable[tuple[tuple[int, int], tuple[PlacedImage, ...]]], context: int,
) -> ImagePlan:  # fmt: skip
    """Find the image tokens of a step's prefill chunks, and replace their ids in `tokens` with the placeholder."""
    shifts = np.zeros(len(tokens), np.int32)
    if decode_shifts is not None:
        shifts[: len(decode_shifts)] = decode_shifts
    indices, embeddings, grids = [np.empty(0, np.int32)], [], [np.empty((0, 3), np.int32)]
    for (first, size), images in chunks:
        start = positions.item(first)
        for image in images:
            shifts[first + max(0, image.positions.item(-1) + 1 - start) : first + size] = image.rope_shift
            low, high = image.positions.searchsorted([start, start + size]).tolist()
            if low < high:
                indices.append(image.positions[low:high] + (first - start))
                tokens[indices[-1]] = image.placeholder
                embeddings.append(image.embeddings[low:high])
                if image.rope_positions is not None:
                    grids.append(image.rope_positions[low:high])
    plan = ImagePlan(np.concatenate(indices), embeddings, np.concatenate(grids), shifts)
    if count := len(plan.rope_positions):
        shifts[plan.indices] = context + np.arange(count) - positions[plan.indices]
    return plan
