"""1x1 convolutions in Triton, fused with the bias, skip connection and ReLU that follow them, forward and backward.

The reference implementations are `conv` and `lateral` in ops/conv.py, and `input_grad` in stage_fused.py.

On channels-last maps such a convolution is a matrix product, and most of its time goes on reading and writing the maps.
So whatever is done to a tile of the result before it is stored comes for free.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rcnn_cli.ops import conv as reference
from rcnn_cli.ops.conv import POINTWISE, Geometry, Layer, conv_grads
from rcnn_cli.ops.fast.stage_fused import Steps

DEPTH = 64  # input channels at a time


@triton.jit(do_not_specialize=["cells", "width"])
def product_kernel(
    x: tl.tensor,
    skip: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    cells: tl.tensor,
    width: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    TRANSPOSED: tl.constexpr,
    DOUBLED: tl.constexpr,
    RELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One program computes a tile of cells and output channels. Programs that read the same cells run together."""
    across = outputs // COLUMNS
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real, steps = rows < cells, tl.arange(0, DEPTH)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, inputs, DEPTH):
        channels = start + steps[:, None]
        weights = tl.load(weight + (channels * outputs + columns if TRANSPOSED else columns * inputs + channels))
        features = tl.load(x + rows * inputs + start + steps[None, :], real, 0.0)
        total = tl.dot(features, weights, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + columns)
    if skip is not None:
        above = rows
        if DOUBLED:
            above = rows.to(tl.int32) // (2 * width) * (width // 2) + rows.to(tl.int32) % width // 2
        total += tl.load(skip + above.to(tl.int64) * outputs + columns, real)
    if gate is not None:
        total = tl.where(tl.load(gate + rows * outputs + columns, real) > 0, total, 0.0)
    if RELU:
        total = tl.maximum(total, 0.0, propagate_nan=tl.PropagateNan.ALL)
    tl.store(y + rows * outputs + columns, total, real)


def tiling(inputs: int, outputs: int) -> dict[str, int]:
    columns = 128 if outputs % 128 == 0 else 64
    return {"ROWS": 128, "COLUMNS": columns, "DEPTH": DEPTH, "num_warps": columns // 16, "num_stages": 3}


def _product(
    x: Tensor,
    weight: Tensor,
    *,
    transposed: bool = False,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    gate: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """Compute a 1x1 convolution of `x`, then add `bias` and `skip`, and apply `gate` and `relu`.

    A `skip` of half the size is upsampled by 2. The result is zeroed wherever `gate` is not positive, which is the
    backward pass of a ReLU whose output was `gate`.
    """
    maps = [None if each is None else each.contiguous(memory_format=torch.channels_last) for each in (x, skip, gate)]
    images, inputs, height, width = x.shape
    outputs, cells = weight.shape[transposed], images * height * width
    y = x.new_empty(images, height, width, outputs).permute(0, 3, 1, 2)
    doubled = skip is not None and skip.shape != y.shape
    tiles = tiling(inputs, outputs)
    launch = product_kernel[(triton.cdiv(cells, tiles["ROWS"]) * outputs // tiles["COLUMNS"],)]
    launch(*maps, weight, bias, y, cells, width, inputs, outputs, transposed, doubled, relu, **tiles)
    return y


def _suits(weight: Tensor, geometry: Geometry) -> bool:
    return geometry == POINTWISE and weight.shape[0] % 64 == weight.shape[1] % 64 == 0


def steps(others: Steps) -> Steps:
    """Return `Steps` for `stage_fused.stage` that use this kernel where it applies, and `others` everywhere else."""

    def conv(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, skip: Any, relu: bool) -> Tensor:
        if not (relu and _suits(weight, geometry)):
            return others.conv(x, weight, bias, geometry, skip, relu)
        return _product(x, weight, bias=bias, skip=skip, relu=True)

    def input_grad(grad: Tensor, x: Tensor, layer: Layer, other: Tensor | None, through_relu: bool) -> Tensor:
        if not (through_relu and _suits(layer.weight, layer.geometry)):
            return others.input_grad(grad, x, layer, other, through_relu)
        return _product(grad, layer.weight, transposed=True, skip=other, gate=x)

    return Steps(conv, input_grad)


class _Lateral(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, coarse: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, skip=coarse)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        of_x, of_weight, _ = conv_grads(grads[0], x, weight, POINTWISE, (*ctx.needs_input_grad[:2], False))
        blocks = grads[0].permute(0, 2, 3, 1).unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
        return of_x, of_weight, blocks.sum((2, 4)).permute(0, 3, 1, 2)


def lateral(x: Tensor, weight: Tensor, bias: Tensor, coarse: Tensor) -> Tensor:
    if not _suits(weight, POINTWISE):
        return reference.lateral(x, weight, bias, coarse)
    x, coarse = (maps.contiguous(memory_format=torch.channels_last) for maps in (x, coarse + bias[:, None, None]))
    y: Tensor = _Lateral.apply(x, weight, coarse)
    return y
