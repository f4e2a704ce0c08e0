"""A model's trainable weights, moved into one flat tensor.

The update, the test that a gradient is finite, and the sum over processes are then a few operations on whole buffers
and not a few for each of 160 layers.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from rcnn_cli.messages import InputError, first_few
from rcnn_cli.model.detector import Detector
from rcnn_cli.model.parameter_groups import group_index_of
from rcnn_cli.weights.types import Tensors

_ALIGNMENT = 64


class Span(NamedTuple):
    """The part of the flat tensor that one parameter group takes: either its matrices, or its other members."""

    elements: slice
    lr_factor: float
    weight_decay: float
    matrices: list[tuple[slice, int]]  # the elements of each, and its number of rows


class FlatParameters:
    def __init__(self, model: Detector, is_matrix: Callable[[str, Tensor], bool]) -> None:
        """`is_matrix` tells, by name and value, the weights that the optimizer cannot treat as mere numbers."""
        groups = model.parameter_groups()
        group_of = group_index_of(groups)
        trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        if left_out := [name for name, weight in trainable.items() if weight not in group_of]:
            raise InputError(f"`parameter_groups` leaves out {first_few(left_out)}. Add it to a group, or freeze it.")
        kind_of = {weight: (group_of[weight], is_matrix(name, weight)) for name, weight in trainable.items()}
        self.named = dict(sorted(trainable.items(), key=lambda item: kind_of[item[1]]))
        self.starts: list[int] = []
        self.spans: list[Span] = []
        end = 0
        for (index, are_matrices), weights in groupby(self.named.values(), kind_of.__getitem__):
            first, group, matrices = end, groups[index], []
            for weight in weights:
                self.starts.append(end)
                if are_matrices:
                    matrices.append((slice(end, end + weight.numel()), len(weight)))
                end += -(-weight.numel() // _ALIGNMENT) * _ALIGNMENT
            self.spans.append(Span(slice(first, end), group.lr_factor, group.weight_decay, matrices))
        self.flat = next(iter(trainable.values())).new_zeros(end)
        for weight, place in zip(self.named.values(), self.views(self.flat).values()):
            weight.data = place.copy_(weight.data)

    def views(self, flat: Tensor) -> Tensors:
        """Views into `flat`, or a buffer of its length, with each weight's name and shape."""
        return {
            name: flat[start : start + weight.numel()].as_strided(weight.shape, weight.stride())
            for (name, weight), start in zip(self.named.items(), self.starts)
        }

    def add_gradient(self, loss: Tensor, totals: Sequence[Tensor]) -> None:
        gradients = torch.autograd.grad(loss, list(self.named.values()), materialize_grads=True)
        # One pair whose strides differ would cost all the others their one shared kernel.
        torch._foreach_add_(list(totals), list(map(_laid_out_as, gradients, totals)))


def _laid_out_as(tensor: Tensor, like: Tensor) -> Tensor:
    """`tensor` with the strides of `like`. It is copied only if they differ along an axis that is longer than 1."""
    if all(length == 1 or ours == theirs for length, ours, theirs in zip(like.shape, tensor.stride(), like.stride())):
        return tensor.as_strided(like.shape, like.stride())
    return torch.empty_like(like).copy_(tensor)
