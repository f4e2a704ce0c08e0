"""What the network is taught: which anchors and RoIs count as which object, and the deltas that would put them on it.

Nothing here has weights. `dump-blobs` and `inspect-anchors` call these same functions.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rcnn_cli.config.schema import Config
from rcnn_cli.ops import boxes as box_ops
from rcnn_cli.ops.kernels import Match, RandomKeys
from rcnn_cli.ops.sampling import random_keys, sample, uniform
from rcnn_cli.structures import Batch, Proposals

_JITTER = 0.15  # of a box's side


class RoiTargets(NamedTuple):
    """The sampled RoIs, foreground first. Each is [B, R, ...]."""

    rois: Tensor  # in network-input pixels
    original_rois: Tensor  # in the image's own
    valid: Tensor
    labels: Tensor  # 0 for background
    objects: Tensor  # the slot of the one that it overlaps most
    gt_boxes: Tensor  # its box, in the image's own pixels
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
        original_rois=rois,
        valid=drawn.valid,
        labels=classes * drawn.is_foreground,
        objects=objects,
        gt_boxes=gt_boxes,
        box_labels=classes * (learns_box & drawn.valid),
        deltas=box_ops.encode(rois, gt_boxes),
    )


def _candidates(proposals: Proposals, batch: Batch, config: Config) -> tuple[Tensor, Tensor, Tensor]:
    """Boxes [B, N, 4] in the image's own pixels, which of them are real, and an id [N] for each.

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
    return box_ops.clip(boxes, batch.original_sizes[:, None], offset)


def most_foreground(config: Config) -> int:
    return round(config.TRAIN.FG_FRACTION * config.TRAIN.BATCH_SIZE_PER_IM)
