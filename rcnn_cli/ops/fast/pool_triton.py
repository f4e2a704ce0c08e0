"""Max pooling in Triton, for a frozen ResNet stem. The reference implementation is `max_pool` in ops/conv.py.

PyTorch's kernel also writes a 64-bit index for each value, and is slower.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rcnn_cli.ops import conv as reference

CELLS = 32


@triton.jit(do_not_specialize=["height", "width"])
def max_pool_kernel(
    x: tl.tensor,
    y: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
    CELLS: tl.constexpr,
) -> None:
    """One program pools `CELLS` cells of one output row.

    Reads beyond the map are clamped to its edge, which changes no maximum and needs no mask.
    """
    row, image = tl.program_id(1), tl.program_id(2).to(tl.int64)
    columns = tl.program_id(0) * CELLS + tl.arange(0, CELLS)[:, None]
    channels = tl.arange(0, BLOCK)[None, :]
    best = tl.full((CELLS, BLOCK), -float("inf"), tl.float32)
    for tap in tl.static_range(9):
        near_y = tl.minimum(tl.maximum(2 * row + tap // 3 - 1, 0), height - 1)
        near_x = tl.minimum(tl.maximum(2 * columns + tap % 3 - 1, 0), width - 1)
        values = tl.load(x + ((image * height + near_y) * width + near_x) * CHANNELS + channels, channels < CHANNELS)
        best = tl.maximum(best, values.to(tl.float32), propagate_nan=tl.PropagateNan.ALL)
    across = tl.cdiv(width, 2)
    cells = (image * tl.num_programs(1) + row) * across + columns
    tl.store(y + cells * CHANNELS + channels, best, (columns < across) & (channels < CHANNELS))


def max_pool(x: Tensor) -> Tensor:
    if x.requires_grad:
        return reference.max_pool(x)
    images, channels, height, width = x.shape
    y = x.new_empty(images, triton.cdiv(height, 2), triton.cdiv(width, 2), channels)
    launch = max_pool_kernel[triton.cdiv(y.shape[2], CELLS), y.shape[1], images]
    x = x.contiguous(memory_format=torch.channels_last)
    launch(x, y, height, width, channels, triton.next_power_of_2(channels), CELLS)
    return y.permute(0, 3, 1, 2)
