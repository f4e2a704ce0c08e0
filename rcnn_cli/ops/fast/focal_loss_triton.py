"""The focal loss in Triton. The reference implementation is `focal_loss` in ops/focal_loss.py.

Each logit is read once forward and once backward, where the reference writes a dozen float32 copies.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048


@triton.jit(do_not_specialize=["anchors"])
def focal_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    valid: tl.tensor,
    sum_grads: tl.tensor,
    result: tl.tensor,
    anchors: tl.tensor,
    alpha: tl.tensor,
    gamma: tl.tensor,
    CLASSES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program takes a block of one image's logits. It writes their loss, or given `sum_grads`, their gradients."""
    image = tl.program_id(1).to(tl.int64)
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = places < anchors * CLASSES
    at, anchor = image * anchors * CLASSES + places, image * anchors + places // CLASSES
    is_true = tl.load(labels + anchor, real, 0) == places % CLASSES + 1
    weight = tl.where(tl.load(valid + anchor, real, 0) != 0, tl.where(is_true, alpha, 1 - alpha), 0.0)
    sign = tl.where(is_true, -1.0, 1.0)
    odds = sign * tl.load(logits + at, real, 0.0).to(tl.float32)  # the log odds of the wrong answer

    small = tl.exp(-tl.abs(odds))
    log_one_plus = tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
    entropy = tl.maximum(odds, 0.0) + log_one_plus
    discount = weight * tl.exp(gamma * (odds - entropy))  # the wrong answer's probability, to the power of gamma
    if sum_grads is None:
        tl.store(result + image * tl.num_programs(0) + tl.program_id(0), tl.sum(discount * entropy))
    else:
        wrong, right = tl.exp(odds - entropy), tl.exp(-entropy)
        tl.store(result + at, tl.load(sum_grads + image) * sign * discount * (wrong + gamma * right * entropy), real)


class _FocalLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, valid: Tensor, alpha: float, gamma: float) -> Tensor:
        images, anchors, classes = logits.shape
        ctx.save_for_backward(logits, labels, valid)
        ctx.grid = triton.cdiv(anchors * classes, BLOCK), images
        ctx.numbers = anchors, float(alpha), float(gamma), classes, BLOCK
        sums = logits.new_empty(ctx.grid[::-1], dtype=torch.float32)
        focal_kernel[ctx.grid](logits, labels, valid, None, sums, *ctx.numbers)
        return sums.sum(1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        logit_grads = torch.empty_like(ctx.saved_tensors[0])
        focal_kernel[ctx.grid](*ctx.saved_tensors, grads[0].contiguous(), logit_grads, *ctx.numbers)
        return logit_grads, None, None, None, None


def focal_loss(logits: Tensor, labels: Tensor, valid: Tensor, alpha: float, gamma: float) -> Tensor:
    sums: Tensor = _FocalLoss.apply(logits.contiguous(), labels.contiguous(), valid.contiguous(), alpha, gamma)
    return sums
