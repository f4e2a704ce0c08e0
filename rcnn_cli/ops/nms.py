"""Greedy non-maximum suppression (NMS) on a batch of box lists.

Take the boxes from the best to the worst, and keep each one unless it overlaps one that is already kept by too much.
The number of boxes kept depends on the data, so the result is a boolean mask, whose shape is fixed.
"""

import numpy as np
import torch
from torch import Tensor

from rcnn_cli.config.conventions import Conventions


def suppression_limit(threshold: float, conventions: Conventions) -> float:
    """Return the largest IoU at which a box is kept: `threshold`, or just under it if the conventions use `>=`."""
    limit = np.float32(threshold)
    return float(np.nextafter(limit, np.float32(0)) if conventions.suppress_at_threshold else limit)


@torch.library.custom_op("rcnn::nms", mutates_args=())
def nms(boxes: Tensor, valid: Tensor, limit: float) -> Tensor:
    """Return a mask [..., N] of the `valid` boxes to keep among `boxes` [..., N, 4], which are sorted best first.

    A box is suppressed if its IoU with an earlier box that was kept is above `limit`.
    """
    from torchvision.ops import nms as nms_of_one_list  # takes seconds to import

    keep = valid.reshape(-1, valid.shape[-1]).clone()
    lists = boxes.reshape(*keep.shape, 4)
    for row in (keep.sum(1) > 1).nonzero()[:, 0].tolist():
        places = keep[row].nonzero()[:, 0]
        keep[row] = False
        # torchvision sorts by score. These boxes are in order already, so minus the place serves as one.
        keep[row, places[nms_of_one_list(lists[row, places], -places.float(), limit)]] = True
    return keep.reshape(valid.shape)


@nms.register_fake
def _(boxes: Tensor, valid: Tensor, limit: float) -> Tensor:
    return valid.new_empty(valid.shape)
