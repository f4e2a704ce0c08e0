"""The operations that have a faster version on some hardware. The model calls them through a `Kernels` tuple."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from rcnn_cli.ops import conv, focal_loss, matching, nms, roi_align, rows, sampling
from rcnn_cli.ops.pyramid import Pyramid

Function = Callable[..., Tensor]
Convolve = Callable[[Tensor, Tensor, Tensor | None, conv.Geometry, Tensor | None, bool], Tensor]
Linear = Callable[[Tensor, Tensor, Tensor], Tensor]
Lateral = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
Stage = Callable[[Tensor, Sequence[conv.FoldedBlock]], Tensor]
FocalLoss = Callable[[Tensor, Tensor, Tensor, float, float], Tensor]
Match = Callable[[Tensor, Tensor, Tensor, Tensor], matching.Matches]
Nms = Callable[[Tensor, Tensor, float], Tensor]
RandomKeys = Callable[[Tensor, Tensor], Tensor]
RoIAlign = Callable[[Pyramid, Tensor, Tensor, int, int], Tensor]


class Kernels(NamedTuple):
    """One implementation of each operation. The defaults are the references: plain PyTorch, for any device."""

    stage: Stage | None = None  # None runs the ResNet's blocks one by one, which is the reference
    lateral: Lateral = conv.lateral
    add_doubled: Callable[[Tensor, Tensor], Tensor] = conv.add_doubled
    max_pool: Callable[[Tensor], Tensor] = conv.max_pool
    focal_loss: FocalLoss = focal_loss.focal_loss
    conv: Convolve = conv.conv
    linear: Linear = F.linear
    match: Match = matching.match
    nms: Nms = nms.nms
    random_keys: RandomKeys = sampling.random_keys
    roi_align: RoIAlign = roi_align.roi_align
    on_rows: Callable[..., Tensor] = rows.on_every_row
    substitutes: tuple[tuple[Function, Function], ...] = ()  # one of PyTorch's, and what timm's networks call instead

    def __deepcopy__(self, memo: object) -> "Kernels":
        return self


PLAIN = Kernels()
