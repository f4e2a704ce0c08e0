"""Resampling masks: from ground truth to RoIs for training, and from RoIs to the image (Mask R-CNN section 3.1)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rcnn_cli.config.conventions import Conventions
from rcnn_cli.ops import boxes as box_ops


def crop_masks(masks: Tensor, extents: Tensor, objects: Tensor, windows: Tensor, side: int) -> Tensor:
    """Return the mask targets, as booleans [B, R, side, side]: each RoI's crop of its object's mask.

    `windows` [B, R, 4] are the RoIs, and `objects` [B, R] the indices of their ground-truth objects. `masks` [B, G, S,
    S] holds each object's mask, from 0 to 255, drawn at a fixed size over its `extents` [B, G, 4].
    """
    extents = box_ops.take(extents, objects)
    size = masks.shape[-1]
    centres = (torch.arange(side, device=masks.device) + 0.5) / side
    at = windows[..., :2, None] + box_ops.sides(windows).clamp(min=1)[..., None] * centres  # [B, R, xy, side]
    at = (at - extents[..., :2, None]) / box_ops.sides(extents).clamp(min=1e-6)[..., None] * size - 0.5
    # Bilinear sampling on a grid is separable: weights_y @ mask @ weights_x.T.
    weights = (1 - (at[..., None] - torch.arange(size, device=masks.device)).abs()).clamp(min=0)
    chosen = box_ops.take(masks.flatten(2), objects).unflatten(2, (size, size)).float()
    return torch.gt(weights[:, :, 1] @ chosen @ weights[:, :, 0].mT, 127.5)


def paste_mask(mask: Tensor, box: Tensor, width: int, height: int, conventions: Conventions) -> tuple[int, int, Tensor]:
    """Resize the probabilities `mask` [M, M] to `box`, in an image of `width` by `height`.

    Return (left, top, patch): the patch of probabilities for the pixels that it covers, and where that starts.
    """
    corners = box_ops.native_corners(box, conventions.offset)
    side = len(mask)
    cell = box_ops.sides(corners) / side
    low, high = corners[:2] - cell, corners[2:] + cell  # padded by one cell of zeros, so that the mask can fade out
    if conventions.paste_on_pixels:
        low, high = low.trunc(), high.trunc().maximum(low.trunc()) + 1
    left, top = (max(0, int(start)) for start in low.tolist())
    right, bottom = (min(int(end) + (end % 1 > 0), limit) for end, limit in zip(high.tolist(), (width, height)))

    def weights(axis: int, first: int, end: int) -> Tensor:
        pixels = torch.arange(first, max(first, end)) + 0.5
        at = ((pixels - low[axis]) / (high - low)[axis].clamp(min=1e-6) * (side + 2) - 0.5).clamp(0, side + 1)
        return (1 - (at[:, None] - torch.arange(side + 2)).abs()).clamp(min=0)

    return left, top, weights(1, top, bottom) @ F.pad(mask, (1, 1, 1, 1)) @ weights(0, left, right).T
