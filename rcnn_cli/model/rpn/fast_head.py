"""Faster ways to compute what `Rpn.forward` does. None of this is needed to understand the RPN.

They read the head's weights without calling its layers, so a head with a forward hook on it runs its plain form.
"""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from rcnn_cli.model.anchors import AnchorPosition, Anchors
from rcnn_cli.model.layers import by_anchor, is_hooked
from rcnn_cli.ops import boxes as box_ops
from rcnn_cli.ops.pyramid import Pyramid

if TYPE_CHECKING:
    from rcnn_cli.model.rpn.head import Rpn


def predict_all(rpn: "Rpn", pyramid: Pyramid) -> Tensor:
    """Return `rpn(pyramid)`, [B, A, 5], with both 1x1 convolutions as one, so that the hidden map is read once."""
    if is_hooked(rpn):
        predicted: Tensor = rpn(pyramid)
        return predicted
    maps = pyramid.maps[: len(rpn.grid.levels)]
    weight, bias = _joined_predictor(rpn, maps[0].dtype)
    used = bias.shape[0]
    weight = F.pad(weight, (0, 0, 0, -used % 8))[:, :, None, None]  # tensor cores take channels by the eight
    outputs = by_anchor([F.conv2d(rpn.conv(level), weight)[:, :used] for level in maps], used)
    return torch.flatten((outputs + bias.float()).unflatten(2, (-1, 5)), 1, 2)


def predict_at(rpn: "Rpn", pyramid: Pyramid, anchors: Anchors, indices: Tensor) -> Tensor:
    """Return the predictions [B, N, 5] for the anchors at `indices` [B, N], from the 3x3 patches under them.

    Only sampled anchors have a gradient, so this spares a backward pass over whole maps that are nearly all zeros.
    """
    patches_outweigh_maps = indices.shape[1] > max(1024, len(anchors.ids) // anchors.anchors_per_cell)
    if patches_outweigh_maps or is_hooked(rpn):
        return box_ops.take(predict_all(rpn, pyramid), indices)
    at = anchors.locate(indices)
    patches = _patches(rpn, pyramid, at).flatten(2)
    assert rpn.conv.bias is not None
    kernel = rpn.conv.weight.permute(0, 2, 3, 1).flatten(1)
    hidden = rpn.kernels.linear(patches, kernel.to(patches.dtype), rpn.conv.bias.to(patches.dtype)).relu()
    whole_cell = F.linear(hidden.float(), *_joined_predictor(rpn, torch.float32)).unflatten(2, (-1, 5))
    return box_ops.take(whole_cell, at.in_cell[..., None])[:, :, 0]


def _patches(rpn: "Rpn", pyramid: Pyramid, at: AnchorPosition) -> Tensor:
    """What a padded 3x3 convolution sees at each cell, [B, N, 3, 3, C]. It is RoIAlign with one cell in a bin."""
    centres = torch.stack([at.x, at.y], 2)
    patches = rpn.kernels.roi_align(pyramid, torch.cat([centres - 1.5, centres + 1.5], 2), at.level, 3, 1)
    # RoIAlign repeats a map's edge, where a convolution pads with zeros.
    near = centres[..., None] + torch.arange(-1, 2, device=centres.device)  # [B, N, xy, 3]
    on_map = (near >= 0) & (near < pyramid.sizes(at.level)[..., None])
    return patches * (on_map[:, :, 1, :, None] & on_map[:, :, 0, None, :])[..., None]


def _joined_predictor(rpn: "Rpn", dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The matrix and bias of both 1x1 convolutions, with each anchor's five rows together."""

    def joined(name: str) -> Tensor:
        objectness = getattr(rpn.objectness, name).view(rpn.grid.anchors_per_cell, 1, -1)
        deltas = getattr(rpn.deltas, name).view(rpn.grid.anchors_per_cell, 4, -1)
        return torch.cat([objectness, deltas], 1).flatten(0, 1).to(dtype)

    return joined("weight"), joined("bias")[:, 0]
