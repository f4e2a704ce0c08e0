"""The model's kernels in the form that ONNX has operators for. No shape in them depends on the data."""

from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from onnxscript import ir
from onnxscript import opset20 as op
from torch import Tensor
from torchvision.ops import roi_align

from rcnn_cli.config.conventions import Conventions
from rcnn_cli.ops.kernels import Kernels
from rcnn_cli.ops.pyramid import Pyramid
from rcnn_cli.ops.roi_align import taps

_BEFORE, _AFTER = 1, 2  # copies of a map's edge that surround it in the atlas, which is as far as a window can reach


def onnx_kernels(conventions: Conventions) -> Kernels:
    pool = partial(_atlas_roi_align, can_leave_the_map=not conventions.aligned_pooling)
    return Kernels(lateral=_lateral, add_doubled=_add_doubled, roi_align=pool)


def _add_doubled(fine: Tensor, coarse: Tensor) -> Tensor:
    """The reference's reshaping takes many seconds to trace on maps of unknown size."""
    return fine + F.interpolate(coarse, scale_factor=2)


def _lateral(x: Tensor, weight: Tensor, bias: Tensor, coarse: Tensor) -> Tensor:
    return _add_doubled(F.conv2d(x, weight, bias), coarse)


def _atlas_roi_align(
    pyramid: Pyramid, windows: Tensor, levels: Tensor, bins: int, samples: int, can_leave_the_map: bool
) -> Tensor:
    """ONNX's RoiAlign reads one map. So the levels are laid one below the other, and each RoI is moved to its own."""
    widest = pyramid.maps[0].shape[3]
    framed = [F.pad(level, (_BEFORE, _AFTER) * 2, mode="replicate") for level in pyramid.maps]
    atlas = torch.cat([F.pad(each, (0, widest - level.shape[3])) for each, level in zip(framed, pyramid.maps)], 2)
    tops = [levels.new_full((), top) for top in accumulate((each.shape[2] for each in framed[:-1]), initial=0)]
    down = torch.stack(tops)[levels][..., None] * torch.tensor([0.0, 1, 0, 1])
    images = torch.arange(len(levels)).float()[:, None, None].expand(-1, levels.shape[1], 1)
    rois = torch.cat([images, windows + down + _BEFORE + 0.5], 2).flatten(0, 1)
    pooled = roi_align(atlas.float(), rois, bins, sampling_ratio=samples, aligned=True)
    pooled = pooled.permute(0, 2, 3, 1).unflatten(0, levels.shape)
    if can_leave_the_map:  # a sample that does so counts as 0, and here it read a copy of the edge
        width, height = pyramid.sizes(levels).float().unbind(2)
        y = taps(windows[..., 1], windows[..., 3], height, bins, samples or 1)[1].sum(3)
        x = taps(windows[..., 0], windows[..., 2], width, bins, samples or 1)[1].sum(3)
        pooled = pooled * (y[..., :, None] * x[..., None, :])[..., None]
    return torch.as_tensor(pooled, dtype=pyramid.maps[0].dtype)


def nms(boxes: Any, valid: Any, limit: float) -> Any:
    """`ops.nms` as ONNX's operator, which wants scores and gives indices. So each box scores by its place."""

    def number(value: int | list[int]) -> Any:
        return op.Constant(value=ir.tensor(np.array(value, np.int64)))

    count = op.Shape(valid, start=-1)
    lists = op.Cast(op.Reshape(valid, op.Concat(number([-1, 1]), count, axis=0)), to=ir.DataType.FLOAT)
    places = op.Cast(op.Range(op.Squeeze(count), number(0), number(-1)), to=ir.DataType.FLOAT)
    corners = op.Reshape(boxes, op.Concat(number([-1]), count, number([4]), axis=0))
    picks = op.NonMaxSuppression(corners, op.Mul(lists, places), count, [limit], [0.5])
    kept = op.ScatterND(op.Mul(lists, 0.0), picks, op.GatherND(lists, picks))
    return op.Reshape(op.Greater(kept, 0.5), op.Shape(valid))


def floor_divide(dividend: Any, divisor: Any) -> Any:
    """The usual translation compares booleans, which OpenCV cannot."""
    if not dividend.dtype.is_integer():
        return op.Floor(op.Div(dividend, divisor))
    return op.Div(op.Sub(dividend, op.Mod(dividend, divisor)), divisor)


TRANSLATIONS: dict[Any, Any] = {torch.ops.rcnn.nms.default: nms, torch.ops.aten.floor_divide.default: floor_divide}
