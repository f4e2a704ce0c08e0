"""NumPy arrays and torch tensors as pictures."""

import numpy as np
import torch
from torch import Tensor

from rcnn_cli.data.dataset import Array
from rcnn_cli.data.images.bit_depth import PixelRange
from rcnn_cli.data.images.decode import Picture, PictureError, as_image, as_picture, deep_picture

_CHANNELS = (1, 3, 4)


def array_picture(given: Array | Tensor, pixel_range: PixelRange) -> Picture:
    """From [H, W] or [H, W, C] in RGB order. A tensor may also be as torchvision has it: [C, H, W], floats to 1."""
    array = _from_tensor(given, pixel_range) if isinstance(given, Tensor) else np.asarray(given)
    is_level = array.dtype.kind in "iuf" if pixel_range else array.dtype.kind == "u" and array.dtype.itemsize <= 2
    if not is_level or not array.size or array.ndim not in (2, 3) or np.atleast_3d(array).shape[2] not in _CHANNELS:
        raise PictureError(
            "an array must be uint8 or uint16 [height, width, 3], in RGB order, "
            f"and this is {array.dtype} {list(array.shape)}"
        )
    array = np.atleast_3d(array)[..., :3]
    return as_picture(as_image(array)) if array.dtype == np.uint8 else deep_picture(array, pixel_range)


def _from_tensor(tensor: Tensor, pixel_range: PixelRange) -> Array:
    tensor = tensor.detach().cpu()
    if tensor.ndim == 3 and len(tensor) in _CHANNELS:
        tensor = tensor.permute(1, 2, 0)
    if not tensor.is_floating_point():
        return tensor.numpy()
    if pixel_range:
        return tensor.float().numpy()
    levels = (tensor.float() * 255).round()
    if not ((levels >= 0) & (levels <= 255)).all():
        raise PictureError("a tensor of floats must run from 0 to 1. Do not normalise it: the detector does that")
    return levels.to(torch.uint8).numpy()
