"""A convolution with what follows it in a ResNet or a pyramid: a bias, a skip connection and a ReLU."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Geometry(NamedTuple):
    """A convolution's options, in the order in which `F.conv2d` takes them."""

    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int


POINTWISE = Geometry((1, 1), (0, 0), (1, 1), 1)  # a 1x1 convolution like this is a matrix product
_ONEDNN_BLOCK = 16  # the channels that oneDNN processes at once with AVX-512


class Layer(NamedTuple):
    """A convolution whose frozen norm is folded into its weight and bias."""

    weight: Tensor
    bias: Tensor
    geometry: Geometry


class FoldedBlock(NamedTuple):
    convs: Sequence[Layer]
    shortcut: Layer | None


def conv(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, skip: Tensor | None, relu: bool) -> Tensor:
    if weight.shape[1] < _ONEDNN_BLOCK and weight.shape[2] == 1 and geometry.stride != (1, 1):
        # oneDNN's backward pass of a strided 1x1 convolution with few input channels writes out of bounds.
        # Subsampling the input and using stride 1 computes the same.
        x, geometry = x[:, :, :: geometry.stride[0], :: geometry.stride[1]], geometry._replace(stride=(1, 1))
    return finish(F.conv2d(x, weight, bias, *geometry), skip, relu)


def finish(y: Tensor, skip: Tensor | None, relu: bool) -> Tensor:
    """Add the `skip` connection and apply the ReLU, both in place, which saves writing two new feature maps."""
    if skip is not None:
        y += skip
    return y.relu_() if relu else y


def conv_grads(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, wanted: Sequence[bool]) -> Sequence[Tensor]:
    """The gradients of a convolution's input, weight and bias, each only if it is `wanted`."""
    stride, padding, dilation, groups = geometry
    grads: Sequence[Tensor] = torch.ops.aten.convolution_backward(
        grad, x, weight, [len(weight)], stride, padding, dilation, False, (0, 0), groups, wanted
    )
    return grads


def lateral(x: Tensor, weight: Tensor, bias: Tensor, coarse: Tensor) -> Tensor:
    """Compute FPN's merge step: a 1x1 convolution of `x`, plus the `coarse` map upsampled by 2.

    The bias is added to `coarse`, which has a quarter as many cells.
    """
    return add_doubled(F.conv2d(x, weight), coarse + bias[:, None, None])


def add_doubled(fine: Tensor, coarse: Tensor) -> Tensor:
    """Return `fine` plus `coarse` upsampled by 2 (nearest neighbour). Broadcasting avoids an upsampled copy."""
    images, channels, height, width = coarse.shape
    blocks = fine.permute(0, 2, 3, 1).reshape(images, height, 2, width, 2, channels)
    summed = blocks + coarse.permute(0, 2, 3, 1)[:, :, None, :, None]
    return summed.reshape(images, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)


def max_pool(x: Tensor) -> Tensor:
    """Apply the max pooling that follows a ResNet's first convolution."""
    return F.max_pool2d(x, 3, stride=2, padding=1)


class _Fold(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.scale = scale[:, None, None, None]
        return torch.mul(weight, ctx.scale, out=torch.empty_like(weight, dtype=dtype))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return grads[0] * ctx.scale, None, None


def fold(weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiply each output channel of `weight` by its `scale`, and cast to `dtype`.

    This takes one kernel forward and one backward, where plain autograd takes two of each.
    """
    folded: Tensor = _Fold.apply(weight, scale, dtype)
    return folded
