"""A depthwise convolution on a CPU, for networks such as ConvNeXt.

oneDNN has no fast kernel for the gradient of such weights. That gradient is itself a depthwise convolution, of the
input by the output's gradient, and computed as one it takes a tenth of the time in bf16 and a quarter in float32.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def conv2d(*arguments: Any, **named: Any) -> Tensor:
    """`F.conv2d`, which still does all but the depthwise convolutions of stride 1 whose weights learn."""
    match arguments:
        case (x, weight, bias, (1, 1), (int(), int()) as padding, (1, 1), groups) if x.ndim == 4:
            if weight.requires_grad and torch.is_grad_enabled() and 1 < groups == len(weight) == x.shape[1]:
                dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
                output: Tensor = _Depthwise.apply(x.to(dtype), weight.to(dtype), padding)
                return output if bias is None else output + bias.to(dtype)[:, None, None]
    return F.conv2d(*arguments, **named)


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, padding: tuple[int, int]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = {"padding": padding, "groups": len(weight)}
        return F.conv2d(x, weight, **ctx.geometry)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, None]:
        x, weight = ctx.saved_tensors
        by_image = [F.conv2d(image[None], its_grad[:, None], **ctx.geometry)[0] for image, its_grad in zip(x, grad)]
        of_input = F.conv_transpose2d(grad, weight, **ctx.geometry) if ctx.needs_input_grad[0] else None
        return of_input, torch.stack(by_image).sum(0)[:, None], None
