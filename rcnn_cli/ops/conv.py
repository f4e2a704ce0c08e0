"""A convolution with what follows it in a ResNet: a bias, a skip connection and a ReLU."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class Geometry(NamedTuple):
    """In the order in which `F.conv2d` takes them."""

    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int


def conv(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, skip: Tensor | None, relu: bool) -> Tensor:
    return finish(F.conv2d(x, weight, bias, *geometry), skip, relu)


def finish(y: Tensor, skip: Tensor | None, relu: bool) -> Tensor:
    """Add and rectify in place, which saves writing a new map twice."""
    if skip is not None:
        y += skip
    return y.relu_() if relu else y
