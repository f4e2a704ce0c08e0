"""The operations that have a faster form on some hardware. The model calls whichever it is handed."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from rcnn_cli.ops import conv, matching, nms, roi_align
from rcnn_cli.ops.pyramid import Pyramid

Convolve = Callable[[Tensor, Tensor, Tensor | None, conv.Geometry, Tensor | None, bool], Tensor]
Match = Callable[[Tensor, Tensor, Tensor, Tensor], matching.Matches]
Nms = Callable[[Tensor, Tensor, float], Tensor]
RoIAlign = Callable[[Pyramid, Tensor, Tensor, int, int], Tensor]


class Kernels(NamedTuple):
    """By default the twins, which are plain PyTorch and run on any device."""

    conv: Convolve = conv.conv
    match: Match = matching.match
    nms: Nms = nms.nms
    roi_align: RoIAlign = roi_align.roi_align
