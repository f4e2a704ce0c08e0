"""Resizing, normalising and padding a whole batch in one Triton launch, with no float32 copies.

The reference implementation is `ToDevice._fill` in data/loading/to_device.py.
"""

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024


@triton.jit
def _taps(places: tl.tensor, length: tl.tensor, step: tl.tensor) -> tl.tuple:
    """For output `places` along one axis, return the two source pixels to interpolate, and the second's weight."""
    at = tl.maximum((places + 0.5) * step - 0.5, 0.0)
    first = tl.minimum(at.to(tl.int32), length - 1)
    return first, tl.minimum(first + 1, length - 1), at - first


@triton.jit
def _between(row: tl.tensor, left: tl.tensor, right: tl.tensor, share: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return (1 - share) * tl.load(row + 3 * left, inside, 0) + share * tl.load(row + 3 * right, inside, 0)


@triton.jit
def _bilinear(source_image: tl.tensor, width: tl.tensor, y: tl.tuple, x: tl.tuple, inside: tl.tensor) -> tl.tensor:
    upper = _between(source_image + 3 * width * y[0], x[0], x[1], x[2], inside)
    lower = _between(source_image + 3 * width * y[1], x[0], x[1], x[2], inside)
    return (1 - y[2]) * upper + y[2] * lower


@triton.jit(do_not_specialize=["canvas_width", "is_bgr", "rounds"])
def fill_kernel(
    canvas: tl.tensor,
    as_bytes: tl.tensor,
    as_floats: tl.tensor,
    sources: tl.tensor,
    steps: tl.tensor,
    mean: tl.tensor,
    std: tl.tensor,
    canvas_width: tl.tensor,
    is_bgr: tl.tensor,
    rounds: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program writes a block of the values (columns x channels) in one row of one image."""
    row, image = tl.program_id(1), tl.program_id(2).to(tl.int64)
    source = sources + image * 6
    start, itemsize = tl.load(source), tl.load(source + 1)
    width, height = tl.load(source + 2).to(tl.int32), tl.load(source + 3).to(tl.int32)
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    column, channel = places // 3, places % 3
    inside = column < tl.where(row < tl.load(source + 5), tl.load(source + 4), 0)

    x, y = _taps(column, width, tl.load(steps + image * 2)), _taps(row, height, tl.load(steps + image * 2 + 1))
    stored = tl.where(is_bgr != 0, 2 - channel, channel)
    if itemsize == 1:
        values = _bilinear(as_bytes + start + stored, width, y, x, inside)
    else:
        values = _bilinear(as_floats + start // 4 + stored, width, y, x, inside)
    values = tl.where(rounds != 0, tl.floor(values + 0.5), values)
    values = tl.div_rn(values - tl.load(mean + channel), tl.load(std + channel))
    at = canvas + (image * tl.num_programs(1) + row) * canvas_width * 3 + places
    tl.store(at, tl.where(inside, values, 0.0), column < canvas_width)


def fill(
    canvas: Tensor, sent: Tensor, sources: Tensor, steps: Tensor, mean: Tensor, std: Tensor, is_bgr: bool, rounds: bool
) -> None:
    """Fill `canvas` [B, H, W, 3] from the images packed in the byte buffer `sent`.

    Each row of `sources` [B, 6] has an image's byte offset, its bytes per value, its width and height, and its width
    and height once resized. `steps` [B, 2] is the number of source pixels per resized pixel, in x and in y.
    """
    images, height, width, _ = canvas.shape
    launch = fill_kernel[triton.cdiv(3 * width, BLOCK), height, images]
    launch(canvas, sent, sent.view(steps.dtype), sources, steps, mean, std, width, int(is_bgr), int(rounds), BLOCK)
