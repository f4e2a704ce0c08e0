"""3x3 convolutions with many channels on a CPU, by Winograd's F(4x4, 3x3) (Lavin and Gray 2016).

The reference implementation is `conv` in ops/conv.py.

A 4x4 tile of outputs takes 36 products for each pair of channels in place of 144. The 6x6 inputs under the tile and the
kernel are both transformed into 36 *points*, multiplied point by point, and transformed back. Each transformed value is
a weighted sum of a few cells, which is what an embedding bag computes, and the products are a grouped 1x1 convolution.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rcnn_cli.ops import conv as reference
from rcnn_cli.ops.conv import Geometry
from rcnn_cli.ops.fast.linear_onednn import product

# The input, kernel and output transforms along one axis, for the interpolation points 0, 1, -1, 2, -2 and infinity.
_OF_INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_OF_KERNEL = torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_TO_OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
_POINTS = 36
_EVERY_OUTPUT = 7  # the index of the point that every output takes with weight 1, so the bias can be added to it
_PLAIN_3X3 = Geometry((1, 1), (1, 1), (1, 1), 1)
_MOST_CELLS = 50_000  # per chunk of whole images, because the points take several times the memory of the maps
# Under these, the transforms cost more than they save.
_FEWEST_CHANNELS = 96
_FEWEST_TILES = 64
_STRIP_CELLS = 12_000  # that a forward pass takes at once, so that their points are neither new pages nor out of cache


class _Taps(NamedTuple):
    """A sparse matrix: the columns that each row reads, and their weights."""

    columns: Tensor
    weights: Tensor

    @classmethod
    def of(cls, matrix: Tensor) -> "_Taps":
        columns = matrix.abs().topk(int((matrix != 0).sum(1).max())).indices
        return cls(columns.int(), matrix.gather(1, columns))


@lru_cache(1024)
def _along(cells: int, is_input: bool, to_points: bool) -> _Taps:
    """Return the input or output transform along an axis of `cells` cells, as a sparse matrix.

    It maps cells to points if `to_points`, and is the transpose otherwise. The backward pass uses the opposite
    direction from the forward pass.
    """
    block = (
        torch.tensor(_OF_INPUT, dtype=torch.float32) if is_input else torch.tensor(_TO_OUTPUT, dtype=torch.float32).T
    )
    tiles = -(-cells // 4)
    matrix = torch.zeros(6 * tiles, 4 * tiles + 2)
    for tile in range(tiles):
        matrix[6 * tile : 6 * tile + 6, 4 * tile : 4 * tile + block.shape[1]] = block
    matrix = matrix[:, is_input : is_input + cells]  # leaving out the padding's columns is what pads with zeros
    return _Taps.of(matrix if to_points else matrix.T)


def _bags(table: Tensor, images: int, y: _Taps, x: _Taps) -> Tensor:
    """Apply the separable transform given by `y` and `x` to `table` [rows, C], as one embedding bag.

    `y` and `x` broadcast against each other. Their columns are offsets among one image's rows of `table`.
    """
    starts = torch.arange(0, len(table), len(table) // images, dtype=torch.int32)
    count = y.columns.shape[-1] * x.columns.shape[-1]
    # Repeating each axis's taps first leaves long runs for the broadcast, which is then several times as fast.
    y, x = (
        _Taps(*(part.repeat_interleave(x.columns.shape[-1], -1) for part in y)),
        _Taps(*(part.tile(y.columns.shape[-1]) for part in x)),
    )
    rows = (starts.view(-1, *[1] * y.columns.ndim) + y.columns) + x.columns
    weights = y.weights.expand(images, *y.weights.shape) * x.weights
    return F.embedding_bag(rows.view(-1, count), table, mode="sum", per_sample_weights=weights.view(-1, count))


def _to_points(maps: Tensor, is_input: bool, tile_rows: slice = slice(None)) -> Tensor:
    """Transform `maps` [B, C, H, W], or some rows of their tiles, to points [tiles, 36, C]."""
    images, channels, height, width = maps.shape
    y, x = _along(height, is_input, True), _along(width, is_input, True)
    y = _Taps(*(part.view(-1, 1, 6, 1, part.shape[1])[tile_rows] for part in (y.columns * width, y.weights)))
    x = _Taps(*(part.view(1, -1, 1, 6, part.shape[1]) for part in x))
    return _bags(maps.permute(0, 2, 3, 1).reshape(-1, channels).contiguous(), images, y, x).view(-1, _POINTS, channels)


def _to_maps(points: Tensor, like: Sequence[int], is_input: bool) -> Tensor:
    """Transform `points` [tiles, 36, C] to maps [B, C, H, W], taking B, H and W from the shape `like`."""
    images, _, height, width = like
    y = _along(height, is_input, False)
    x = _along(width, is_input, False)
    across = -(-width // 4)
    y = _Taps((y.columns // 6 * across * _POINTS + y.columns % 6 * 6)[:, None], y.weights[:, None])
    x = _Taps((x.columns // 6 * _POINTS + x.columns % 6)[None], x.weights[None])
    return _bags(points.flatten(0, 1), images, y, x).view(images, height, width, -1).permute(0, 3, 1, 2)


def _transformed(kernel: Tensor) -> Tensor:
    """The points of `kernel` [K, C, 3, 3], as the weight of a convolution with a group for each point."""
    points = product(torch.kron(_OF_KERNEL, _OF_KERNEL), kernel.permute(2, 3, 0, 1).reshape(9, -1))
    return points.view(-1, 1, 1, kernel.shape[1]).permute(0, 3, 1, 2)


def _multiply(points: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply `points` [tiles, 36, C] by a `_transformed` kernel, giving [tiles, 36, K]."""
    outputs = kernel.shape[0] // _POINTS
    bias = None if bias is None else F.pad(bias, (_EVERY_OUTPUT * outputs, (_POINTS - 1 - _EVERY_OUTPUT) * outputs))
    row = points.view(1, 1, len(points), -1).permute(0, 3, 1, 2)
    # On one thread, `F.conv2d` would take the groups one by one, and copy each.
    multiplied = torch.mkldnn_convolution(row, kernel, bias, (0, 0), (1, 1), (1, 1), _POINTS)
    return multiplied.permute(0, 2, 3, 1).reshape(len(points), _POINTS, outputs)


def _convolved(x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    """The forward pass, on a few small maps at a time, or on a strip of a large one."""
    count, _, height, width = x.shape
    x = x.contiguous(memory_format=torch.channels_last)
    images, strips = max(1, _STRIP_CELLS // (height * width)), -(-height * width // _STRIP_CELLS)
    tile_rows = -(-height // (4 * strips))
    parts = []
    for some in x.split(images):
        for start in range(0, -(-height // 4), tile_rows):
            points = _multiply(_to_points(some, True, slice(start, start + tile_rows)), kernel, bias)
            like = (len(some), 0, min(4 * tile_rows, height - 4 * start), width)
            parts.append(_to_maps(points, like, is_input=False).permute(0, 2, 3, 1).flatten(0, 2))
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).view(count, height, width, -1).permute(0, 3, 1, 2)


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)  # not x's points: they are over twice as large, and cheap to recompute
        return _convolved(x, _transformed(weight), bias).detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        of_x, of_weight, of_bias = ctx.needs_input_grad
        grad = _to_points(grads[0], is_input=False)
        x_grad = None
        weight_grad = None
        if of_x:
            x_grad = _to_maps(_multiply(grad, _transformed(weight.transpose(0, 1)), None), x.shape, is_input=True)
        if of_weight:
            pairs = zip(grad.unbind(1), _to_points(x, is_input=True).unbind(1))
            by_point = torch.stack([product(outputs.contiguous().T, inputs.contiguous()) for outputs, inputs in pairs])
            by_cell = product(torch.kron(_OF_KERNEL, _OF_KERNEL).T, by_point.flatten(1))
            weight_grad = by_cell.view(3, 3, *weight.shape[:2]).permute(2, 3, 0, 1)
        return x_grad, weight_grad, grad[:, _EVERY_OUTPUT].sum(0) if of_bias else None


def conv(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, skip: Tensor | None, relu: bool) -> Tensor:
    is_wide = min(weight.shape[:2]) >= _FEWEST_CHANNELS and x.numel() >= 16 * _FEWEST_TILES * x.shape[1]
    if not (is_wide and geometry == _PLAIN_3X3 and weight.shape[2] == 3):
        return reference.conv(x, weight, bias, geometry, skip, relu)
    parts = [_Winograd.apply(part, weight, bias) for part in x.split(max(1, _MOST_CELLS // x[0, 0].numel()))]
    return reference.finish(parts[0] if len(parts) == 1 else torch.cat(parts), skip, relu)
