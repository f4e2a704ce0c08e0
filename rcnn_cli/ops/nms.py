"""Greedy non-maximum suppression on many lists at once.

Which boxes survive depends on the data, so the answer is a mask, whose shape does not.
"""

import numpy as np
import torch
from torch import Tensor

from rcnn_cli.config.conventions import Conventions


def suppression_limit(threshold: float, conventions: Conventions) -> float:
    """The largest IoU that does not suppress."""
    limit = np.float32(threshold)
    return float(np.nextafter(limit, np.float32(0)) if conventions.suppress_at_threshold else limit)


@torch.library.custom_op("rcnn::nms", mutates_args=())
def nms(boxes: Tensor, valid: Tensor, limit: float) -> Tensor:
    """Which of `boxes` [..., N, 4], sorted best first, overlap no better survivor by more than `limit`."""
    from torchvision.ops import nms as nms_of_one_list  # takes seconds to import

    keep = valid.reshape(-1, valid.shape[-1]).clone()
    lists = boxes.reshape(*keep.shape, 4)
    for row in (keep.sum(1) > 1).nonzero()[:, 0].tolist():
        places = keep[row].nonzero()[:, 0]
        keep[row] = False
        keep[row, places[nms_of_one_list(lists[row, places], -places.float(), limit)]] = True
    return keep.reshape(valid.shape)


@nms.register_fake
def _(boxes: Tensor, valid: Tensor, limit: float) -> Tensor:
    return valid.new_empty(valid.shape)
