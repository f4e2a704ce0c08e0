"""Arithmetic on boxes [..., 4]. Every function broadcasts over the leading dimensions.

Deltas are the parametrisation of Faster R-CNN's equation 2. For `offset`, see config/conventions.py.
"""

import torch
from torch import Tensor


def sides(boxes: Tensor) -> Tensor:
    """Width and height, [..., 2]."""
    return boxes[..., 2:] - boxes[..., :2]


def area(boxes: Tensor) -> Tensor:
    width, height = sides(boxes).unbind(-1)
    return width * height


def iou(a: Tensor, b: Tensor) -> Tensor:
    """Intersection over union; 0 for two boxes without area."""
    width = torch.minimum(a[..., 2], b[..., 2]).sub_(torch.maximum(a[..., 0], b[..., 0])).clamp_(min=0)
    height = torch.minimum(a[..., 3], b[..., 3]).sub_(torch.maximum(a[..., 1], b[..., 1])).clamp_(min=0)
    shared = width.mul_(height)
    return shared.div_((area(a) + area(b)).sub_(shared).clamp_(min=1e-12))


def encode(sources: Tensor, targets: Tensor) -> Tensor:
    """Return the deltas (dx, dy, dw, dh) that turn `sources` into `targets`.

    dx and dy are the shift of the centre, in units of the source's width and height. dw and dh are the logs of the
    ratios of the sizes.
    """
    # Padding has no area. Its deltas are never used, but they must be finite to be multiplied by 0.
    source_sides = sides(sources).clamp(min=1e-6)
    target_sides = sides(targets).clamp(min=1e-6)
    shift = (targets[..., :2] + target_sides / 2) - (sources[..., :2] + source_sides / 2)
    return torch.cat([shift / source_sides, (target_sides / source_sides).log()], -1)


def decode(sources: Tensor, deltas: Tensor, max_log_growth: float) -> Tensor:
    """Apply `deltas` to `sources`: the inverse of `encode`. dw and dh are capped, so that `exp` cannot overflow."""
    source_sides = sides(sources)
    centres = sources[..., :2] + source_sides * (0.5 + deltas[..., :2])
    half_sides = source_sides * deltas[..., 2:].clamp(max=max_log_growth).exp() / 2
    return torch.cat([centres - half_sides, centres + half_sides], -1)


def clip(boxes: Tensor, size: Tensor, offset: int) -> Tensor:
    """Keep boxes inside an image of `size` [..., 2]."""
    low = boxes[..., :2].clamp(min=0).minimum(size - offset)
    high = boxes[..., 2:].clamp(min=offset).minimum(size)
    return torch.cat([low, high], -1)


def rescale(boxes: Tensor, scale: Tensor, offset: int) -> Tensor:
    """Scale `boxes` to follow their image, which was resized by the factors `scale` [..., 2]."""
    return torch.cat([boxes[..., :2] * scale, (boxes[..., 2:] - offset) * scale + offset], -1)


def native_corners(boxes: Tensor, offset: int) -> Tensor:
    """Convert our half-open corners to those of the conventions in use. Detectron's x2 and y2 are inclusive."""
    return torch.cat([boxes[..., :2], boxes[..., 2:] - offset], -1)


def take(rows: Tensor, indices: Tensor) -> Tensor:
    """Gather `rows` [..., N, D] at `indices` [..., M], giving [..., M, D]."""
    return rows.gather(-2, indices[..., None].expand(*indices.shape, rows.shape[-1]))
