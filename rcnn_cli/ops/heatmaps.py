"""Keypoints as heatmaps over an RoI (Mask R-CNN section 5): from a point to its cell, and back."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rcnn_cli.ops import boxes as box_ops

_CUBIC = -0.75  # the coefficient of OpenCV's and PyTorch's bicubic filter
_RIVALS, _WINDOW, _ROUNDS = 4, 16, 3  # peaks, pixels along each side of a closer look at one, and such looks
_NEAR = 1 / 14  # of the RoI's sides: the heatmap's mass this near to a point is the confidence in it


def cells_of(points: Tensor, rois: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Return the cell of each of `points` [..., J, 3] in a map of `side` x `side` over `rois` [..., 4], row by row.

    Also return whether it has one, which a point that is unlabelled or outside its RoI does not.
    """
    low, high, xy = rois[..., None, :2], rois[..., None, 2:], points[..., :2]
    cells = torch.where(xy == high, side - 1, ((xy - low) * (side / (high - low).clamp(min=1e-6))).floor())
    inside = ((cells >= 0) & (cells < side)).all(-1) & (points[..., 2] > 0)
    return torch.where(inside, cells[..., 1] * side + cells[..., 0], 0).long(), inside


def upsampling_matrix(side: int, factor: int, fades: bool) -> Tensor:
    """Bilinear upsampling along one axis, [side * factor, side]. If it `fades`, what lies beyond the edge is 0."""
    at = (torch.arange(side * factor) + 0.5) / factor - 0.5
    return (1 - ((at if fades else at.clamp(0, side - 1))[:, None] - torch.arange(side)).abs()).clamp(min=0)


def peaks(heatmaps: Tensor, boxes: Tensor, least_side: int = 0) -> Tensor:
    """Return x, y and a confidence [N, J, 3] for the logits `heatmaps` [N, J, S, S] over `boxes` [N, 4].

    The point is the brightest pixel of the map once it is enlarged bicubically to the size of its box, or to
    `least_side`. That size depends on the data, so only a fixed number of the pixels are computed: an even spread,
    and then ever closer ones around its few best peaks.
    """
    side = heatmaps.shape[-1]
    sides = box_ops.sides(boxes).clamp(min=1)[:, None]  # [N, 1, xy]
    pixels = sides.ceil().clamp(min=least_side)[:, None]  # [N, 1, 1, xy]
    padded = F.pad(heatmaps, (2, 2, 2, 2), mode="replicate")[:, :, None]
    step = (pixels / (2 * side)).clamp(min=1)
    values, places = _enlarged(padded, pixels, torch.zeros_like(pixels), step, 2 * side)
    is_peak = values[:, :, 0] == F.max_pool2d(values[:, :, 0], 3, stride=1, padding=1)
    is_new = (places.diff(dim=4, prepend=places[..., :1] - 1) > 0)[:, :, 0]  # a small box has fewer pixels than that
    is_peak = is_peak & is_new[:, :, 1, :, None] & is_new[:, :, 0, None]
    best = _best(torch.where(is_peak[:, :, None], values, -torch.inf), places, _RIVALS)
    for _ in range(_ROUNDS):
        step = (4 * step / _WINDOW).clamp(min=1)
        best = _best(*_enlarged(padded, pixels, best - step * (_WINDOW // 2), step, _WINDOW), 1)
    shares = ((best + 0.5) / pixels)[:, :, 0]  # [N, J, xy]
    centres = (torch.arange(side, device=boxes.device) + 0.5) / side
    is_near = ((centres - shares[..., None]).abs() <= max(_NEAR, 1 / side)).float()  # [N, J, xy, S]
    mass = heatmaps.flatten(2).softmax(2).view_as(heatmaps) * is_near[:, :, 1, :, None] * is_near[:, :, 0, None]
    return torch.cat([boxes[:, None, :2] + shares * sides, mass.sum((2, 3))[..., None]], 2)


def _enlarged(padded: Tensor, pixels: Tensor, starts: Tensor, step: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Some pixels of the maps enlarged to `pixels`: a square from each of W `starts`, as [N, J, W, count, count].

    Also their columns and rows, [N, 1 or J, W, xy, count]. The maps come with two cells of their edge around them.
    """
    side, steps = padded.shape[-1] - 4, torch.arange(count, device=padded.device)
    places = (starts[..., None] + step[..., None] * steps).floor().clamp(min=0).minimum(pixels[..., None] - 1)
    at = ((places + 0.5) * side / pixels[..., None] + 1.5)[..., None]
    at = torch.where(at.isnan(), 2, at)  # OpenVINO gets `nan_to_num` wrong
    taps = at.floor() + torch.arange(-1, 3, device=at.device)
    x = (at - taps).abs()
    cubic = torch.where(x <= 1, ((_CUBIC + 2) * x - _CUBIC - 3) * x * x + 1, (((x - 5) * x + 8) * x - 4) * _CUBIC)
    weights = x.new_zeros(*places.shape, side + 4).scatter(5, taps.long(), cubic)
    return weights[:, :, :, 1] @ padded @ weights[:, :, :, 0].mT, places


def _best(values: Tensor, places: Tensor, count: int) -> Tensor:
    """The columns and rows [N, J, count, xy] of the highest of what `_enlarged` gave."""
    side, flat = values.shape[-1], values.flatten(2)
    best = flat.argmax(2, keepdim=True) if count == 1 else flat.topk(count).indices  # argmax takes the first of a tie
    indices = torch.stack([best // side**2 * side + best % side, best // side], 2)
    return places.transpose(2, 3).flatten(3).expand(-1, flat.shape[1], -1, -1).gather(3, indices).mT
