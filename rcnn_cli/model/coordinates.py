"""Moving boxes between an image's original pixels and those of the resized copy that the network is given.

Labels and detections are in the first. Anchors, proposals and RoIs are in the second. For `offset`, see `Conventions`.
"""

from torch import Tensor

from rcnn_cli.ops.boxes import rescale
from rcnn_cli.structures import Batch


def to_input_pixels(boxes: Tensor, batch: Batch, offset: int) -> Tensor:
    """Convert `boxes` [B, N, 4] from the original pixels of each image of `batch` to network-input pixels."""
    return rescale(boxes, batch.scales[:, None], offset)


def to_original_pixels(boxes: Tensor, batch: Batch, offset: int) -> Tensor:
    """The inverse of `to_input_pixels`."""
    return rescale(boxes, 1 / batch.scales[:, None], offset)
