"""A linear layer on a CPU through oneDNN. The reference implementation is `torch.nn.functional.linear`.

PyTorch uses oneDNN for convolutions, but sends float32 matrix products to MKL, which takes twice as long on AMD's
processors.
"""

from typing import Any

import torch
from torch import Tensor


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """`a @ b + bias`, with no gradient."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise(a, b.T, bias, "none", [], "")
    return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad = grads[0].contiguous()
        of_x, of_weight, of_bias = ctx.needs_input_grad
        return (
            product(grad, weight) if of_x else None,
            product(grad.T, x) if of_weight else None,
            grad.sum(0) if of_bias else None,
        )


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """It takes its arguments as `F.linear` does, since timm's networks call it in that one's place."""
    y: Tensor = _Linear.apply(input.reshape(-1, input.shape[-1]), weight, bias)
    return y.view(*input.shape[:-1], -1)
