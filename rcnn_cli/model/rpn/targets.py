"""What the RPN is taught: which anchors count as objects, and the deltas that would move them onto those objects.

Nothing here has weights. `dump-blobs` and `inspect-anchors` call these same functions.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rcnn_cli.config.schema import TrainConfig
from rcnn_cli.model.anchors import Anchors
from rcnn_cli.model.coordinates import to_input_pixels
from rcnn_cli.ops import boxes as box_ops
from rcnn_cli.ops.kernels import PLAIN, Kernels
from rcnn_cli.ops.matching import Matches
from rcnn_cli.ops.sampling import sample
from rcnn_cli.structures import Batch


class AnchorRules(NamedTuple):
    """How anchors are labelled."""

    positive_iou: float
    negative_iou: float
    margin: float  # how far past the image's border an anchor may reach; any distance, if under 0
    offset: int  # see `Conventions`
    weakest_iou: float = 0.0  # a positive anchor with less is counted as one, yet taught as background


class AnchorLabels(NamedTuple):
    """Each is [B, A]. An anchor that is neither positive nor negative is ignored."""

    positive: Tensor
    negative: Tensor
    trained_positive: Tensor  # positive, and not under `weakest_iou`
    matches: Matches


def label_anchors(
    anchors: Tensor, gt_boxes: Tensor, gt_valid: Tensor, sizes: Tensor, rules: AnchorRules, kernels: Kernels = PLAIN
) -> AnchorLabels:
    """Faster R-CNN section 3.1.2: positive if it overlaps an object well, or better than any other anchor does."""
    inside = _inside(anchors, sizes, rules.margin, rules.offset)
    matches = kernels.match(anchors.expand(len(gt_boxes), -1, -1), inside, gt_boxes, gt_valid)
    positive = matches.is_best | (matches.iou >= rules.positive_iou)
    # In Detectron a best match under the negative threshold can be drawn as a negative too. Here it stays positive.
    negative = inside & (matches.iou < rules.negative_iou) & ~positive
    trained_positive = positive & (matches.iou >= rules.weakest_iou) if rules.weakest_iou else positive
    return AnchorLabels(positive, negative, trained_positive, matches)


def _inside(boxes: Tensor, sizes: Tensor, margin: float, offset: int) -> Tensor:
    """Which of `boxes` [A, 4] cross the border of each image by no more than `margin`; all, if that is negative."""
    if margin < 0:
        return boxes.new_ones(len(sizes), len(boxes), dtype=torch.bool)
    x1, y1, x2, y2 = box_ops.native_corners(boxes, offset).unbind(1)
    width, height = (sizes + margin)[:, :, None].unbind(1)
    return (x1 >= -margin) & (y1 >= -margin) & (x2 < width) & (y2 < height)


class RpnTargets(NamedTuple):
    """The sampled anchors. Each is [B, N, ...]."""

    indices: Tensor  # into the list of anchors
    positive: Tensor
    valid: Tensor
    deltas: Tensor


def rpn_targets(
    anchors: Anchors, batch: Batch, rules: AnchorRules, train: TrainConfig, kernels: Kernels = PLAIN
) -> RpnTargets:
    """Faster R-CNN section 3.1.3: a small sample, or the negatives would drown the positives."""
    gt_boxes = to_input_pixels(batch.gt_boxes, batch, rules.offset)
    labels = label_anchors(anchors.boxes, gt_boxes, batch.gt_valid, batch.sizes, rules, kernels)
    keys, count = kernels.random_keys(anchors.ids, batch.seeds), train.RPN_BATCH_SIZE_PER_IM
    drawn = sample(labels.positive, labels.negative, keys, count, int(train.RPN_FG_FRACTION * count))
    objects = box_ops.take(gt_boxes, labels.matches.gt_index.gather(1, drawn.indices))
    deltas = box_ops.encode(anchors.boxes[drawn.indices], objects)
    return RpnTargets(drawn.indices, drawn.is_foreground, drawn.valid, deltas)
