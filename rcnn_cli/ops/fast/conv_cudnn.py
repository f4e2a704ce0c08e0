"""Convolution, bias, skip connection and ReLU as one cuDNN call, which writes the feature map once, not three times.

The reference implementation is `conv` in ops/conv.py.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rcnn_cli.ops import conv as reference
from rcnn_cli.ops.conv import Geometry, conv_grads

_STEM = Geometry((2, 2), (3, 3), (1, 1), 1)


class _ConvRelu(torch.autograd.Function):
    """Adds a backward pass to cuDNN's fused calls, which PyTorch exposes without one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, geometry: Geometry, skip: Tensor | None) -> Tensor:
        if skip is None:
            y = torch.cudnn_convolution_relu(x, weight, bias, *geometry)
        else:
            y = torch.cudnn_convolution_add_relu(x, weight, skip, 1, bias, *geometry)
        ctx.save_for_backward(x, weight, y)
        ctx.geometry = geometry
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, y = ctx.saved_tensors
        grad = torch.ops.aten.threshold_backward(grads[0], y, 0)
        of_inputs = conv_grads(grad, x, weight, ctx.geometry, ctx.needs_input_grad[:3])
        return *of_inputs, None, grad if ctx.needs_input_grad[4] else None


def conv(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, skip: Tensor | None, relu: bool) -> Tensor:
    if not relu or bias is None or geometry.groups > 1:
        return reference.conv(x, weight, bias, geometry, skip, relu)
    if geometry == _STEM and weight.shape[1:] == (3, 7, 7) and x.shape[2] % 2 == x.shape[3] % 2 == 0:
        # Tensor cores want many channels, and an image has three. Taking each 2x2 of pixels as one cell makes this
        # 7x7 convolution of stride 2 a 4x4 one of stride 1. The padding is then written out, as it is uneven.
        x, weight = _space_to_depth(x, before=2, after=1), _space_to_depth(F.pad(weight, (1, 0, 1, 0)), 0, 0)
        geometry = geometry._replace(stride=(1, 1), padding=(0, 0))
    elif missing := -x.shape[1] % 8:  # tensor cores need a multiple of 8 channels
        x, weight = (F.pad(part, (0, 0, 0, 0, 0, missing)) for part in (x, weight))
    # Converted here, once, and not again by the backward pass.
    x, weight = (part.contiguous(memory_format=torch.channels_last) for part in (x, weight))
    skip = None if skip is None else skip.contiguous(memory_format=torch.channels_last)
    y: Tensor = _ConvRelu.apply(x, weight, bias, geometry, skip)
    return y


def _space_to_depth(x: Tensor, before: int, after: int) -> Tensor:
    """Fold each 2x2 block of pixels into channels: [B, 3, H, W] to [B, 16, H / 2, W / 2], plus padding.

    The last four channels are zeros, and both spatial axes get `before` and `after` cells of zero padding.
    """
    images, _, height, width = x.shape
    blocks = x.permute(0, 2, 3, 1).reshape(images, height // 2, 2, width // 2, 6).transpose(2, 3)
    cells = x.new_zeros(images, before + height // 2 + after, before + width // 2 + after, 16)
    cells[:, before : before + height // 2, before : before + width // 2, :12].unflatten(3, (2, 6)).copy_(blocks)
    return cells.permute(0, 3, 1, 2)
