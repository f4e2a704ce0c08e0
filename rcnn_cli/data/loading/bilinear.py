"""Resizing pixels, on the host or on a device. transforms.py decides the size."""

import torch
from torch import Tensor

from rcnn_cli.config.conventions import Resize
from rcnn_cli.data.loading.transforms import Transform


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
