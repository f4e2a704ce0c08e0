"""NumPy arrays and torch tensors as images."""

import numpy as np
import torch
from torch import Tensor

from rcnn_cli.data.dataset import Array
from rcnn_cli.data.images.bit_depth import PixelRange
from rcnn_cli.data.images.decode import DecodedImage, ImageError, as_decoded, as_image, deep_image

_CHANNELS = (1, 3, 4)


def from_array(given: Array | Tensor, pixel_range: PixelRange) -> DecodedImage:
    """Convert an RGB array [H, W] or [H, W, C]. A tensor may also be torchvision-style: [C, H, W], floats in 0..1."""
    array = _from_tensor(given, pixel_range) if isinstance(given, Tensor) else np.asarray(given)
    is_level = array.dtype.kind in "iuf" if pixel_range else array.dtype.kind == "u" and array.dtype.itemsize <= 2
    if not is_level or not array.size or array.ndim not in (2, 3) or np.atleast_3d(array).shape[2] not in _CHANNELS:
        raise ImageError(
            "an array must be uint8 or uint16 [height, width, 3], in RGB order, "
            f"and this is {array.dtype} {list(array.shape)}"
        )
    array = np.atleast_3d(array)[..., :3]
    return as_decoded(as_image(array)) if array.dtype == np.uint8 else deep_image(array, pixel_range)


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
        raise ImageError("a tensor of floats must run from 0 to 1. Do not normalise it: the detector does that")
    return levels.to(torch.uint8).numpy()
