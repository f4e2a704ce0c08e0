"""What the RPN is taught: which anchors count as objects, and the deltas that would move them onto those objects."""

from typing import NamedTuple

import torch
from torch import Tensor

from rcnn_cli.config.schema import Config
from rcnn_cli.model.anchors import Anchors
from rcnn_cli.ops import boxes as box_ops
from rcnn_cli.ops.kernels import Match, RandomKeys
from rcnn_cli.ops.matching import Matches
from rcnn_cli.ops.sampling import random_keys, sample
from rcnn_cli.structures import Batch


class Thresholds(NamedTuple):
    positive: float
    negative: float
    margin: float  # how far past the border an anchor may reach; any distance, if under 0
    weakest: float = 0.0  # a positive anchor with less IoU than this is counted as one, yet taught as background


def thresholds(config: Config) -> Thresholds:
    train, retina = config.TRAIN, config.RETINANET
    if not retina.RETINANET_ON:
        return Thresholds(train.RPN_POSITIVE_OVERLAP, train.RPN_NEGATIVE_OVERLAP, train.RPN_STRADDLE_THRESH)
    weakest = retina.NEGATIVE_OVERLAP if config.conventions.retina.resets_weak_matches else 0
    return Thresholds(retina.POSITIVE_OVERLAP, retina.NEGATIVE_OVERLAP, -1, weakest)


class AnchorLabels(NamedTuple):
    """Each is [B, A]. An anchor that is neither positive nor negative is ignored."""

    positive: Tensor
    negative: Tensor
    trained_positive: Tensor  # positive, and not too weak
    matches: Matches


def label_anchors(
    anchors: Tensor, gt_boxes: Tensor, gt_valid: Tensor, sizes: Tensor, config: Config, match: Match
) -> AnchorLabels:
    """Faster R-CNN section 3.1.2: positive if it overlaps an object well, or better than any other anchor does."""
    limits = thresholds(config)
    inside = _inside(anchors, sizes, limits.margin, config.conventions.offset)
    matches = match(anchors.expand(len(gt_boxes), -1, -1), inside, gt_boxes, gt_valid)
    positive = matches.is_best | (matches.iou >= limits.positive)
    # In Detectron a best match under the negative threshold can be drawn as a negative too. Here it stays positive.
    negative = inside & (matches.iou < limits.negative) & ~positive
    trained_positive = positive & (matches.iou >= limits.weakest) if limits.weakest else positive
    return AnchorLabels(positive, negative, trained_positive, matches)


def resized_gt_boxes(batch: Batch, config: Config) -> Tensor:
    return box_ops.rescale(batch.gt_boxes, batch.scales[:, None], config.conventions.offset)


def _inside(boxes: Tensor, sizes: Tensor, margin: float, offset: int) -> Tensor:
    """Which of `boxes` [A, 4] cross the border of each image by no more than `margin`; all, if that is negative."""
    if margin < 0:
        return boxes.new_ones(len(sizes), len(boxes), dtype=torch.bool)
    x1, y1, x2, y2 = box_ops.native_corners(boxes, offset).unbind(1)
    width, height = (sizes + margin)[:, :, None].unbind(1)
    return (x1 >= -margin) & (y1 >= -margin) & (x2 < width) & (y2 < height)


class RpnTargets(NamedTuple):
    """The sampled anchors. Each is [B, N, ...]."""

    indices: Tensor
    positive: Tensor
    valid: Tensor
    deltas: Tensor


def rpn_targets(
    anchors: Anchors, batch: Batch, config: Config, match: Match, keys_of: RandomKeys = random_keys
) -> RpnTargets:
    """Faster R-CNN section 3.1.3: a small sample, or the negatives would drown the positives."""
    gt_boxes = resized_gt_boxes(batch, config)
    count = config.TRAIN.RPN_BATCH_SIZE_PER_IM
    labels = label_anchors(anchors.boxes, gt_boxes, batch.gt_valid, batch.sizes, config, match)
    keys = keys_of(anchors.ids, batch.seeds)
    drawn = sample(labels.positive, labels.negative, keys, count, int(config.TRAIN.RPN_FG_FRACTION * count))
    objects = box_ops.take(gt_boxes, labels.matches.gt_index.gather(1, drawn.indices))
    return RpnTargets(*drawn, box_ops.encode(anchors.boxes[drawn.indices], objects))
