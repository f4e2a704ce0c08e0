"""What the network is taught: which anchors and RoIs count as which object, and the deltas that would put them on it.

Nothing here has weights. `dump-blobs` and `inspect-anchors` call these same functions.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rcnn_cli.config.schema import Config
from rcnn_cli.data.batches import Batch
from rcnn_cli.ops import boxes as box_ops
from rcnn_cli.ops.anchors import Anchors
from rcnn_cli.ops.kernels import Match, RandomKeys
from rcnn_cli.ops.masks import crop_masks
from rcnn_cli.ops.matching import Matches
from rcnn_cli.ops.sampling import random_keys, sample, uniform

_JITTER = 0.15  # of a box's side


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
    learnt: Tensor  # positive, and not too weak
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
    learnt = positive & (matches.iou >= limits.weakest) if limits.weakest else positive
    return AnchorLabels(positive, negative, learnt, matches)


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


class RetinaTargets(NamedTuple):
    labels: Tensor  # [B, A], 0 for background
    counted: Tensor  # [B, A], not ignored
    deltas: Tensor  # [B, A, 4]
    positives: Tensor  # [B], what the losses are divided by


def retina_targets(anchors: Anchors, batch: Batch, config: Config, match: Match) -> RetinaTargets:
    """RetinaNet section 4.1: no sampling, since the focal loss discounts the easy negatives."""
    gt_boxes = resized_gt_boxes(batch, config)
    positive, negative, learnt, matches = label_anchors(
        anchors.boxes, gt_boxes, batch.gt_valid, batch.sizes, config, match
    )
    return RetinaTargets(
        labels=torch.where(learnt, batch.gt_labels.gather(1, matches.gt_index), 0),
        counted=positive | negative,
        deltas=box_ops.encode(anchors.boxes, box_ops.take(gt_boxes, matches.gt_index)),
        positives=positive.sum(1) + config.conventions.retina.extra_count,
    )


class Proposals(NamedTuple):
    boxes: Tensor  # [B, R, 4] in network-input pixels; zeros where not valid
    scores: Tensor  # [B, R]
    valid: Tensor  # [B, R]

    @classmethod
    def stored(cls, batch: Batch, offset: int) -> "Proposals":
        boxes = box_ops.rescale(batch.proposals, batch.scales[:, None], offset)
        return cls(boxes, batch.has_proposal.float(), batch.has_proposal)


class RoiTargets(NamedTuple):
    """The sampled RoIs, foreground first. Each is [B, R, ...]."""

    rois: Tensor  # in network-input pixels
    own_rois: Tensor  # in the picture's own
    valid: Tensor
    labels: Tensor  # 0 for background
    objects: Tensor  # the slot of the one that it overlaps most
    gt_boxes: Tensor  # its box, in the picture's own pixels
    box_labels: Tensor  # the class whose box it learns; 0 for none
    deltas: Tensor  # not yet multiplied by MODEL.BBOX_REG_WEIGHTS


def roi_targets(
    proposals: Proposals, batch: Batch, config: Config, match: Match, keys_of: RandomKeys = random_keys
) -> RoiTargets:
    """Fast R-CNN section 2.3: match the candidates to the objects, draw a sample, and encode its boxes.

    Crowd regions are not among the objects. In Detectron they are, and a proposal on one learns some other box.
    """
    train = config.TRAIN
    candidates, real, ids = _candidates(proposals, batch, config)
    matches = match(candidates, real, batch.gt_boxes, batch.gt_valid)
    background = real & (matches.iou >= train.BG_THRESH_LO) & (matches.iou < train.BG_THRESH_HI)
    keys = keys_of(ids, ~batch.seeds)  # other draws than the anchors'
    drawn = sample(matches.iou >= train.FG_THRESH, background, keys, train.BATCH_SIZE_PER_IM, most_foreground(config))

    rois = box_ops.take(candidates, drawn.indices)
    objects = matches.gt_index.gather(1, drawn.indices)
    classes = batch.gt_labels.gather(1, objects)
    learns_box = matches.iou.gather(1, drawn.indices) >= train.BBOX_THRESH
    gt_boxes = box_ops.take(batch.gt_boxes, objects)
    return RoiTargets(
        rois=box_ops.rescale(rois, batch.scales[:, None], config.conventions.offset),
        own_rois=rois,
        valid=drawn.valid,
        labels=classes * drawn.is_foreground,
        objects=objects,
        gt_boxes=gt_boxes,
        box_labels=classes * (learns_box & drawn.valid),
        deltas=box_ops.encode(rois, gt_boxes),
    )


def _candidates(proposals: Proposals, batch: Batch, config: Config) -> tuple[Tensor, Tensor, Tensor]:
    """Boxes [B, N, 4] in the picture's own pixels, which of them are real, and an id [N] for each.

    The objects' own boxes join the proposals, so that the head has foreground to learn from at the first step.
    """
    offset = config.conventions.offset
    guesses = box_ops.rescale(proposals.boxes, 1 / batch.scales[:, None], offset)
    has_guess = proposals.valid
    if count := config.TRAIN.JITTERED_BOXES:
        guesses = torch.cat([_jittered_boxes(batch, count, offset), guesses], 1)
        has_guess = torch.cat([batch.gt_valid[:, :1].expand(-1, count), has_guess], 1)
    # Even for guesses and odd for objects, so that neither's padding renumbers the other.
    of_guesses = torch.arange(guesses.shape[1], device=guesses.device)
    of_objects = torch.arange(batch.gt_boxes.shape[1], device=guesses.device)
    ids = torch.cat([2 * of_guesses, 2 * of_objects + 1])
    return torch.cat([guesses, batch.gt_boxes], 1), torch.cat([has_guess, batch.gt_valid], 1), ids


def _jittered_boxes(batch: Batch, count: int, offset: int) -> Tensor:
    """Objects' boxes, each a little off, as [B, count, 4]. They stand in for a trained RPN's proposals."""
    draws = uniform(5 * count, batch.seeds + 1).unflatten(1, (count, 5))
    picks = (draws[..., 0] * batch.gt_valid.sum(1, keepdim=True)).long()  # the real objects come first
    moves = (2 * draws[..., 1:] - 1) * _JITTER
    deltas = torch.cat([moves[..., :2], 2 * moves[..., 2:]], 2)  # a growth is shared between two edges
    boxes = box_ops.decode(box_ops.take(batch.gt_boxes, picks), deltas, max_log_growth=1)
    return box_ops.clip(boxes, batch.own_sizes[:, None], offset)


def most_foreground(config: Config) -> int:
    return round(config.TRAIN.FG_FRACTION * config.TRAIN.BATCH_SIZE_PER_IM)


class MaskTargets(NamedTuple):
    """The foreground RoIs. Each is [B, F, ...]."""

    rois: Tensor
    labels: Tensor
    valid: Tensor
    masks: Tensor


def mask_targets(sampled: RoiTargets, batch: Batch, config: Config, match: Match) -> MaskTargets:
    """Mask R-CNN section 3.1: the part of its object's mask that lies in each foreground RoI."""
    first = RoiTargets(*(field[:, : max(1, most_foreground(config))] for field in sampled))
    windows = box_ops.native_corners(first.own_rois, config.conventions.offset)
    objects = first.objects
    has_mask = box_ops.area(batch.gt_extents) > 0
    valid = (first.labels > 0) & has_mask.gather(1, objects)
    if config.conventions.masks_by_outline:
        outlines = box_ops.native_corners(batch.gt_extents, -config.conventions.offset)
        objects = match(first.own_rois, valid, outlines, has_mask).gt_index
    masks = crop_masks(batch.gt_masks, batch.gt_extents, objects, windows, config.MRCNN.RESOLUTION)
    return MaskTargets(first.rois, first.labels, valid, masks)
