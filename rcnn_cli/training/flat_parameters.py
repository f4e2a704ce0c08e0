"""A model's trainable weights, moved into one flat tensor.

The update, the test that a gradient is finite, and the sum over processes are then a few operations on whole buffers
and not a few for each of 160 layers.
"""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from rcnn_cli.weights.types import BODY, Tensors

Kind = Literal["body", "weight", "norm", "bias"]
KINDS: tuple[Kind, ...] = ("body", "weight", "norm", "bias")
_ALIGNMENT = 64


def _kind(name: str) -> Kind:
    if name.endswith(".bias"):
        return "bias"
    return "norm" if name.endswith(".norm.weight") else "body" if name.startswith(BODY) else "weight"


class FlatParameters:
    def __init__(self, model: nn.Module) -> None:
        trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.named = dict(sorted(trainable.items(), key=lambda item: KINDS.index(_kind(item[0]))))
        self.starts: list[int] = []
        self.spans: dict[Kind, slice] = {}
        end = 0
        for name, weight in self.named.items():
            self.starts.append(end)
            first = self.spans[_kind(name)].start if _kind(name) in self.spans else end
            end += -(-weight.numel() // _ALIGNMENT) * _ALIGNMENT
            self.spans[_kind(name)] = slice(first, end)
        self.flat = next(iter(trainable.values())).new_zeros(end)
        for weight, place in zip(self.named.values(), self.views(self.flat).values()):
            weight.data = place.copy_(weight.data)

    def views(self, flat: Tensor) -> Tensors:
        """A buffer like `flat` as a tensor for each weight."""
        return {
            name: flat[start : start + weight.numel()].as_strided(weight.shape, weight.stride())
            for (name, weight), start in zip(self.named.items(), self.starts)
        }

    def add_gradient(self, loss: Tensor, totals: Sequence[Tensor]) -> None:
        gradients = torch.autograd.grad(loss, list(self.named.values()), materialize_grads=True)
        # One pair whose strides differ would cost all the others their one shared kernel.
        torch._foreach_add_(list(totals), list(map(_laid_out_as, gradients, totals)))


def _laid_out_as(tensor: Tensor, like: Tensor) -> Tensor:
    """With the very strides of `like`. Along an axis of length 1 they mean nothing, and can be changed for free."""
    if all(length == 1 or ours == theirs for length, ours, theirs in zip(like.shape, tensor.stride(), like.stride())):
        return tensor.as_strided(like.shape, like.stride())
    return torch.empty_like(like).copy_(tensor)
