"""Resizing an image to a shorter side, with a cap on the longer one. Each of the conventions does it its own way.

one_scale   Detectron: one factor for both axes, the size rounded, bilinear with no antialiasing
floored     torchvision: the size floored, so a factor for each axis, bilinear with no antialiasing
eight_bit   Detectron2: the size rounded, a factor for each axis, and Pillow's antialiased filter on whole numbers
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rcnn_cli.config.conventions import Resize
from rcnn_cli.data.dataset import Array


class Transform(NamedTuple):
    """Each is [..., 2]."""

    original_size: Array
    size: Array
    scale: Array


def resize_transform(original_size: Array, short_side: int | Array, max_side: int, rule: Resize) -> Transform:
    shorter = original_size.min(-1, keepdims=True)
    longer = original_size.max(-1, keepdims=True)
    wanted = np.asarray(short_side)[..., None] / shorter
    capped = max_side / longer
    if rule == "one_scale":
        scale = np.where((wanted * longer).round() > max_side, capped, wanted)
        return Transform(
            original_size, (original_size * scale).round().clip(min=1).astype(np.int64), scale.repeat(2, -1)
        )
    exact = original_size * np.minimum(wanted, capped)
    size = (exact if rule == "floored" else exact + 0.5).clip(min=1).astype(np.int64)
    return Transform(original_size, size, size / original_size)


def padded(size: Array, multiple: int) -> Array:
    rounded_up: Array = -(-size // multiple) * multiple
    return rounded_up


def interpolate(pixels: Tensor, transform: Transform, rule: Resize) -> Tensor:
    """Bilinear resizing of `pixels` [H, W, 3] to float32 [height, width, 3]."""
    width, height = transform.size.tolist()
    scale_x, scale_y = transform.scale.tolist()
    # PyTorch ignores the factor along an axis whose length does not change, so such an axis gets a pixel to spare.
    # The input gets it and not the output, because a GPU's kernel would then read past the end.
    if height == pixels.shape[0]:
        pixels = torch.cat([pixels, pixels[-1:]], 0)
    if width == pixels.shape[1]:
        pixels = torch.cat([pixels, pixels[:, -1:]], 1)
    planes = pixels[None].permute(0, 3, 1, 2).float()
    resized: Tensor = torch.ops.aten.upsample_bilinear2d(planes, [height, width], False, scale_y, scale_x)
    resized = resized[0].permute(1, 2, 0)
    return (resized + 0.5).floor_() if rule == "eight_bit" else resized
