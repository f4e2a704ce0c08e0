"""A stage of residual blocks as one operation with its own backward pass.

The reference implementation is `Block` in model/backbone/resnet.py.

Autograd makes three passes over the gradient of a block's input: it computes the convolution's gradient, adds the
shortcut's, and applies the ReLU's mask. With the whole stage in view, one kernel can do all three.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rcnn_cli.ops.conv import POINTWISE, FoldedBlock, Geometry, Layer, conv_grads


class Steps(NamedTuple):
    """The two operations that a stage is built from: `conv.conv` and `input_grad`, or faster versions of them."""

    conv: Callable[[Tensor, Tensor, Tensor | None, Geometry, Tensor | None, bool], Tensor]
    input_grad: Callable[[Tensor, Tensor, Layer, Tensor | None, bool], Tensor]


def input_grad(grad: Tensor, x: Tensor, layer: Layer, other: Tensor | None, through_relu: bool) -> Tensor:
    """Return the gradient of `layer` with respect to its input `x`, plus `other`, which may be overwritten.

    With `through_relu`, the sum is also propagated back through the ReLU that produced `x`.
    """
    if other is not None and layer.geometry == POINTWISE:
        total = other
        rows(total).addmm_(rows(grad), layer.weight.flatten(1))
    else:
        total = conv_grads(grad, x, layer.weight, layer.geometry, (True, False, False))[0]
        total = total if other is None else total.add_(other)
    return torch.ops.aten.threshold_backward(total, x, 0, grad_input=total) if through_relu else total


def rows(maps: Tensor) -> Tensor:
    """A view of channels-last `maps` [B, C, H, W] as [cells, C]."""
    return maps.permute(0, 2, 3, 1).view(-1, maps.shape[1])


def _biases(blocks: Sequence[FoldedBlock], dtype: torch.dtype) -> Iterator[Tensor]:
    """Return each convolution's bias, all cast to `dtype` at once.

    A shortcut's bias is added to that of its block's last convolution, which saves a pass over a feature map.
    """
    biases = []
    for (*first, last), shortcut in blocks:
        biases += [*(layer.bias for layer in first), last.bias + shortcut.bias if shortcut else last.bias]
    return iter(torch.split(torch.cat(biases).to(dtype), [len(bias) for bias in biases]))


def _forward(x: Tensor, blocks: Sequence[FoldedBlock], steps: Steps, inputs: list[Tensor] | None = None) -> Tensor:
    """Run the blocks on `x`. If `inputs` is given, append each convolution's input to it, for the backward pass."""
    biases = _biases(blocks, x.dtype)
    for convs, shortcut in blocks:
        skip = x if shortcut is None else steps.conv(x, shortcut.weight, None, shortcut.geometry, None, False)
        for layer in convs:
            if inputs is not None:
                inputs.append(x)
            x = steps.conv(x, layer.weight, next(biases), layer.geometry, skip if layer is convs[-1] else None, True)
    return x


class _Stage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, blocks: Sequence[FoldedBlock], steps: Steps, x: Tensor, *weights: Tensor) -> Tensor:
        inputs: list[Tensor] = []
        y = _forward(x, blocks, steps, inputs)
        ctx.blocks, ctx.steps = blocks, steps
        ctx.save_for_backward(*inputs, y)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, y = ctx.saved_tensors
        grad = torch.ops.aten.threshold_backward(grads[0].contiguous(memory_format=torch.channels_last), y, 0)
        weight_grads = []

        def back_through(layer: Layer, grad: Tensor, x: Tensor, other: Tensor | None, through_relu: bool) -> Any:
            weight_grads.append(conv_grads(grad, x, layer.weight, layer.geometry, (False, True, False))[1])
            is_needed = x is not first_input or ctx.needs_input_grad[2]
            return ctx.steps.input_grad(grad, x, layer, other, through_relu) if is_needed else None

        first_input = inputs[0]
        for (first, *later), shortcut in reversed(ctx.blocks):
            of_skip = grad
            for layer in reversed(later):
                grad = back_through(layer, grad, inputs.pop(), None, True)
            x = inputs.pop()
            if shortcut is not None:
                of_skip = back_through(shortcut, of_skip, x, None, False)
            grad = back_through(first, grad, x, of_skip, x is not first_input)
        return None, None, grad, *reversed(weight_grads)


def stage(steps: Steps, x: Tensor, blocks: Sequence[FoldedBlock]) -> Tensor:
    """Run `blocks` on `x`. Their biases get no gradient, since they come from frozen batch norms."""
    x = x.contiguous(memory_format=torch.channels_last)
    layers = [layer for (first, *later), shortcut in blocks for layer in (first, shortcut, *later) if layer]
    weights = [layer.weight for layer in layers]  # in the reverse of the order that the backward pass meets them
    if not any(tensor.requires_grad for tensor in (x, *weights)) or not torch.is_grad_enabled():
        return _forward(x, blocks, steps)
    y: Tensor = _Stage.apply(blocks, steps, x, *weights)
    return y
