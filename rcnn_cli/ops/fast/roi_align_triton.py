"""RoIAlign in Triton. The reference implementation is `roi_align` in ops/roi_align.py.

This reads the feature maps in place, where the reference copies them into `Pyramid.table`.

Bilinear sampling is separable, so the share of a cell in a bin is a weight in y times a weight in x. For a square tile
of cells those shares form a bins x cells matrix, and pooling the tile is a matrix product, which runs on tensor cores
for any number of samples. The gradient is the transposed product, gathered a tile at a time. That needs no atomics, so
it is deterministic.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rcnn_cli.ops.pyramid import Pyramid

ROIS_AT_ONCE = tl.constexpr(512)


@triton.jit
def _share(
    low: tl.tensor,
    high: tl.tensor,
    size: tl.tensor,
    bins: tl.tensor,
    cells: tl.tensor,
    BINS: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> tl.tensor:
    """Along one axis of a window, the weight of `cells` in `bins`, which broadcast against each other."""
    step = tl.div_rn(high - low, BINS * 1.0)  # `/` is approximate, and 21 / 7 would round up to 4 samples
    samples = SAMPLES if SAMPLES > 0 else tl.ceil(step).to(tl.int32)
    total = (bins + cells) * 0.0
    for sample in range(samples):
        at = low + (bins + (sample + 0.5) / samples) * step
        weight = tl.where((at >= -1) & (at <= size), 1.0 / samples, 0.0)
        at = tl.minimum(tl.maximum(at, 0.0), size - 1.0)
        total += weight * tl.maximum(1 - tl.abs(at - cells), 0.0)
    return total


@triton.jit
def _reach(low: tl.tensor, high: tl.tensor, size: tl.tensor) -> tl.tuple:
    """The first and last cell that a window can read along one axis."""
    first = tl.minimum(tl.maximum(low, 0.0), size - 1.0)
    last = tl.minimum(tl.maximum(high, 0.0) + 1, size - 1.0)
    return first.to(tl.int32), last.to(tl.int32)


@triton.jit(do_not_specialize=["rois", "level", "height", "width"])
def pool_kernel(
    features: tl.tensor,
    windows: tl.tensor,
    levels: tl.tensor,
    pooled: tl.tensor,
    rois: tl.tensor,
    level: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    BINS: tl.constexpr,
    SAMPLES: tl.constexpr,
    CHANNELS: tl.constexpr,
    SIDE: tl.constexpr,
    BIN_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program pools a block of one RoI's bins and channels from each tile under its window, if it is on `level`."""
    roi = tl.program_id(0).to(tl.int64)
    if tl.load(levels + roi) != level:
        return
    bins = tl.program_id(1) * BIN_BLOCK + tl.arange(0, BIN_BLOCK)[:, None]
    channels = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[None, :]
    features += roi // rois * height * width * CHANNELS
    window = windows + roi * 4
    x1, y1, x2, y2 = tl.load(window), tl.load(window + 1), tl.load(window + 2), tl.load(window + 3)
    first_y, last_y = _reach(y1, y2, height)
    first_x, last_x = _reach(x1, x2, width)

    steps, cells = tl.arange(0, SIDE)[None, :], tl.arange(0, SIDE * SIDE)[:, None]
    total = tl.zeros((BIN_BLOCK, BLOCK), tl.float32)
    for top in range(first_y, last_y + 1, SIDE):
        in_y = _share(y1, y2, height, bins // BINS, top + steps, BINS, SAMPLES)
        for left in range(first_x, last_x + 1, SIDE):
            y, x = top + cells // SIDE, left + cells % SIDE
            needed = (y <= last_y) & (x <= last_x) & (channels < CHANNELS)
            tile = tl.load(features + (y * width + x) * CHANNELS + channels, needed, 0.0)
            in_x = _share(x1, x2, width, bins % BINS, left + steps, BINS, SAMPLES)
            shares = tl.reshape(in_y[:, :, None] * in_x[:, None, :], (BIN_BLOCK, SIDE * SIDE))
            total = tl.dot(shares.to(tile.dtype), tile, total, input_precision="ieee")
    tl.store(
        pooled + (roi * BINS * BINS + bins) * CHANNELS + channels, total, (bins < BINS * BINS) & (channels < CHANNELS)
    )


@triton.jit(do_not_specialize=["rois", "level", "height", "width", "adds"])
def unpool_kernel(
    map_grad: tl.tensor,
    windows: tl.tensor,
    levels: tl.tensor,
    pooled_grad: tl.tensor,
    rois: tl.tensor,
    level: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    adds: tl.tensor,
    BINS: tl.constexpr,
    SAMPLES: tl.constexpr,
    CHANNELS: tl.constexpr,
    SIDE: tl.constexpr,
    BIN_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program finds the gradient of a block of channels on one tile of `level`, from each RoI that reaches it.

    If it `adds` that to a gradient which is already there, a tile that no RoI reaches is left untouched.
    """
    image = tl.program_id(1).to(tl.int64)
    channels = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[None, :]
    windows, levels = windows + image * rois * 4, levels + image * rois
    pooled_grad += image * rois * BINS * BINS * CHANNELS
    top, left = tl.program_id(0) // tl.cdiv(width, SIDE) * SIDE, tl.program_id(0) % tl.cdiv(width, SIDE) * SIDE

    steps, cells = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE * SIDE)[:, None]
    total, reached = tl.zeros((SIDE * SIDE, BLOCK), tl.float32), 0
    for start in range(0, rois, ROIS_AT_ONCE):
        some = tl.minimum(start + tl.arange(0, ROIS_AT_ONCE), rois - 1)
        first_x, last_x = _reach(tl.load(windows + some * 4), tl.load(windows + some * 4 + 2), width)
        first_y, last_y = _reach(tl.load(windows + some * 4 + 1), tl.load(windows + some * 4 + 3), height)
        reaches = (first_x < left + SIDE) & (last_x >= left) & (first_y < top + SIDE) & (last_y >= top)
        waiting = tl.where(reaches & (tl.load(levels + some) == level), some, rois)
        roi = tl.min(waiting)
        while roi < rois:
            window = windows + roi * 4
            x1, y1, x2, y2 = tl.load(window), tl.load(window + 1), tl.load(window + 2), tl.load(window + 3)
            for first_bin in range(0, BINS * BINS, BIN_BLOCK):
                bins = first_bin + tl.arange(0, BIN_BLOCK)
                real = (bins[:, None] < BINS * BINS) & (channels < CHANNELS)
                grad = tl.load(pooled_grad + (roi * BINS * BINS + bins[:, None]) * CHANNELS + channels, real, 0.0)
                in_y = _share(y1, y2, height, bins[None, :] // BINS, top + steps, BINS, SAMPLES)
                in_x = _share(x1, x2, width, bins[None, :] % BINS, left + steps, BINS, SAMPLES)
                shares = tl.reshape(in_y[:, None, :] * in_x[None, :, :], (SIDE * SIDE, BIN_BLOCK))
                total = tl.dot(shares.to(grad.dtype), grad, total, input_precision="ieee")
            roi = tl.min(tl.where(waiting > roi, waiting, rois))
            reached += 1

    y, x = top + cells // SIDE, left + cells % SIDE
    at = map_grad + ((image * height + y) * width + x) * CHANNELS + channels
    on_map = (y < height) & (x < width) & (channels < CHANNELS)
    if adds == 0:
        tl.store(at, total, on_map)
    elif reached > 0:
        tl.store(at, total + tl.load(at, on_map), on_map)


class Tiling(NamedTuple):
    """The tile sizes, in the order of the kernels' last three arguments: `SIDE`, `BIN_BLOCK` and `BLOCK`."""

    side: int
    bin_block: int
    channel_block: int


def tiling(bins: int, channels: int, has_tensor_cores: bool) -> Tiling:
    """Choose the tile sizes. Without tensor cores `tl.dot` holds its operands in registers, so they must be small."""
    side, most_channels = (8, 128) if has_tensor_cores else (4, 64)
    bin_block = min(side * side, triton.next_power_of_2(bins * bins))
    return Tiling(side, max(16, bin_block), max(16, min(most_channels, triton.next_power_of_2(channels))))


def _uses_tensor_cores(features: Tensor) -> bool:
    """Return True if `tl.dot` would use tensor cores: for 16-bit types, from compute capability 8.0.

    It is also True for CPU tensors, which only Triton's interpreter takes.
    """
    return not features.is_cuda or (
        features.itemsize == 2 and torch.cuda.get_device_capability(features.device)[0] >= 8
    )


OPTIONS = {"num_warps": 4, "num_stages": 1}


class _RoIAlign(torch.autograd.Function):
    """RoIAlign that also returns the feature maps unchanged, for the next operation that reads them.

    That operation's gradient then arrives in this backward pass, which adds to it in place. Otherwise autograd would
    have each reader write a whole pyramid of gradient, nearly all zeros, and sum them.
    """

    @staticmethod
    def forward(
        ctx: Any, windows: Tensor, levels: Tensor, bins: int, samples: int, *maps: Tensor
    ) -> tuple[Tensor, ...]:
        channels = maps[0].shape[1]
        tiles = tiling(bins, channels, _uses_tensor_cores(maps[0]))
        ctx.set_materialize_grads(False)
        ctx.where, ctx.shapes = (windows.contiguous(), levels.contiguous()), [level.shape for level in maps]
        ctx.tiles, ctx.constants = tiles, (bins, samples, channels, *tiles)
        pooled = maps[0].new_empty(*levels.shape, bins, bins, channels)
        grid = levels.numel(), triton.cdiv(bins * bins, tiles.bin_block), triton.cdiv(channels, tiles.channel_block)
        for level, features in enumerate(maps):
            sizes = levels.shape[1], level, *features.shape[2:]
            pool_kernel[grid](features, *ctx.where, pooled, *sizes, *ctx.constants, **OPTIONS)
        return pooled, *maps

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        pooled_grad, *map_grads = grads
        side, _, block = ctx.tiles
        for level, (images, channels, height, width) in enumerate(ctx.shapes if pooled_grad is not None else ()):
            pooled_grad = pooled_grad.contiguous()
            if adds := map_grads[level] is not None:
                map_grads[level] = map_grads[level].contiguous(memory_format=torch.channels_last)
            else:
                map_grads[level] = pooled_grad.new_empty(images, height, width, channels).permute(0, 3, 1, 2)
            grid = triton.cdiv(height, side) * triton.cdiv(width, side), images, triton.cdiv(channels, block)
            sizes = pooled_grad.shape[1], level, height, width, int(adds)
            unpool_kernel[grid](map_grads[level], *ctx.where, pooled_grad, *sizes, *ctx.constants, **OPTIONS)
        return None, None, None, None, *map_grads


def roi_align(pyramid: Pyramid, windows: Tensor, levels: Tensor, bins: int, samples: int) -> Tensor:
    outputs: tuple[Tensor, ...] = _RoIAlign.apply(windows, levels, bins, samples, *pyramid.maps)
    pooled, *handed_on = outputs
    if pooled.requires_grad:
        pyramid.maps = handed_on
    return pooled
