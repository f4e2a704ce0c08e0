"""RoIAlign (Mask R-CNN section 3) from the pyramid level that suits each RoI (FPN equation 1).

An RoI becomes a *window* on one map, in cells, with cell centres at whole numbers. The window is cut into bins, and a
bin is the mean of a grid of bilinear samples.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from rcnn_cli.config.conventions import Conventions
from rcnn_cli.config.model_schema import FpnConfig
from rcnn_cli.ops import boxes as box_ops
from rcnn_cli.ops.pyramid import Pyramid


def roi_levels(rois: Tensor, fpn: FpnConfig) -> Tensor:
    """Return the pyramid level of each of `rois` [..., 4], 2 for P2. Each doubling of size is one level coarser."""
    doublings = torch.log2(box_ops.area(rois).clamp(min=0).sqrt() / fpn.ROI_CANONICAL_SCALE + 1e-6)
    return (fpn.ROI_CANONICAL_LEVEL + doublings).floor().clamp(fpn.ROI_MIN_LEVEL, fpn.ROI_MAX_LEVEL).long()


def roi_windows(rois: Tensor, strides: Tensor, conventions: Conventions) -> Tensor:
    """Convert `rois` from image pixels to windows on feature maps with these `strides`."""
    windows = box_ops.native_corners(rois, conventions.offset) / strides[..., None]
    if conventions.aligned_pooling:
        return windows - 0.5
    return torch.cat([windows[..., :2], windows[..., 2:].maximum(windows[..., :2] + 1)], -1)


def roi_align(pyramid: Pyramid, windows: Tensor, levels: Tensor, bins: int, samples: int) -> Tensor:
    """Pool `windows` [B, R, 4] on the maps at `levels` [B, R], 0 for the finest, into [B, R, bins, bins, C].

    A bin averages `samples` x `samples` points, each interpolated from four cells. So it is a weighted sum of a fixed
    number of rows of `pyramid.table`, which is what `F.embedding_bag` computes. With `samples` 0, a bin takes about one
    sample for each cell that it covers.
    """
    if samples == 0:
        return _adaptive(pyramid, windows, levels, bins)
    width, height = pyramid.sizes(levels).unbind(2)
    y, y_weight = taps(windows[..., 1], windows[..., 3], height, bins, samples)
    x, x_weight = taps(windows[..., 0], windows[..., 2], width, bins, samples)
    row_starts = pyramid.starts(levels)[..., None, None] + y * width[..., None, None]
    rows = row_starts[..., :, None, :, None] + x[..., None, :, None, :]  # [B, R, bins, bins, taps, taps]
    weights = y_weight[..., :, None, :, None] * x_weight[..., None, :, None, :]
    bags = (-1, (2 * samples) ** 2)
    pooled = F.embedding_bag(rows.view(bags), pyramid.table, mode="sum", per_sample_weights=weights.view(bags))
    return pooled.view(*levels.shape, bins, bins, -1).to(pyramid.maps[0].dtype)


def taps(low: Tensor, high: Tensor, size: Tensor, bins: int, samples: int) -> tuple[Tensor, Tensor]:
    """Along one axis, the cells that each bin reads and their weights, both [B, R, bins, 2 * samples]."""
    low, high, size = low[..., None], high[..., None], size[..., None]
    at = low + (high - low) * (torch.arange(bins * samples, device=low.device) + 0.5) / (bins * samples)
    share = ((at >= -1) & (at <= size)) / samples  # a sample further off the map counts as 0
    at = at.clamp(min=0).minimum(size - 1)
    cells = torch.stack([at.long(), (at.long() + 1).minimum(size - 1)], -1)
    weights = torch.stack([(1 - at.frac()) * share, at.frac() * share], -1)
    return cells.view(*at.shape[:2], bins, -1), weights.view(*at.shape[:2], bins, -1)


def _adaptive(pyramid: Pyramid, windows: Tensor, levels: Tensor, bins: int) -> Tensor:
    """RoIAlign with a number of samples that depends on the RoI's size, through torchvision.

    To keep shapes fixed, every window is pooled on every level, as an empty box on all levels but its own, and the
    results are summed.
    """
    from torchvision.ops import roi_align as align_on_one_map  # takes seconds to import

    def pool(level: int, features: Tensor) -> Tensor:
        due = torch.where(levels[..., None] == level, windows + 0.5, 0)
        pooled: Tensor = align_on_one_map(features.float(), list(due), bins, aligned=True)
        return pooled

    pooled = torch.stack([pool(level, features) for level, features in enumerate(pyramid.maps)]).sum(0)
    return pooled.permute(0, 2, 3, 1).view(*levels.shape, bins, bins, -1).to(pyramid.maps[0].dtype)
