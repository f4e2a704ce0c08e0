"""What the box head is taught (Fast R-CNN section 2.3): a sample of RoIs, each with a class and deltas.

Nothing here has weights. `dump-blobs` calls these same functions.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rcnn_cli.config.schema import TrainConfig
from rcnn_cli.model.coordinates import to_input_pixels, to_original_pixels
from rcnn_cli.ops import boxes as box_ops
from rcnn_cli.ops.kernels import PLAIN, Kernels
from rcnn_cli.ops.matching import Matches
from rcnn_cli.ops.sampling import Sample, sample, uniform
from rcnn_cli.structures import Batch, Proposals

_JITTER = 0.15  # of a box's side


class Candidates(NamedTuple):
    """The boxes that RoIs are drawn from."""

    boxes: Tensor  # [B, N, 4], in the image's original pixels
    valid: Tensor  # [B, N]
    ids: Tensor  # [N], from which their random keys are made


class RoiTargets(NamedTuple):
    """The sampled RoIs, foreground first. Each is [B, R, ...]."""

    rois: Tensor  # in network-input pixels
    original_rois: Tensor  # in the image's original pixels
    valid: Tensor
    labels: Tensor  # 0 for background
    gt_index: Tensor  # which of the batch's G objects it overlaps most
    iou: Tensor  # with that object
    gt_boxes: Tensor  # that object's box, in the image's original pixels
    box_labels: Tensor  # the class whose box it learns; 0 for none
    deltas: Tensor  # not yet multiplied by MODEL.BBOX_REG_WEIGHTS


def roi_targets(
    proposals: Proposals, batch: Batch, train: TrainConfig, offset: int, kernels: Kernels = PLAIN
) -> RoiTargets:
    """Match the candidates to the objects, draw a sample of them, and label it.

    Crowd regions are not among the objects. In Detectron they are, and a proposal on one learns some other box.
    """
    candidates = candidates_of(proposals, batch, train.JITTERED_BOXES, offset)
    matches = kernels.match(candidates.boxes, candidates.valid, batch.gt_boxes, batch.gt_valid)
    keys = kernels.random_keys(candidates.ids, ~batch.seeds)  # other draws than the anchors'
    drawn = sample_rois(matches.iou, candidates.valid, keys, train)
    return label_rois(candidates, matches, drawn, batch, train.BBOX_THRESH, offset)


def sample_rois(iou: Tensor, valid: Tensor, keys: Tensor, train: TrainConfig) -> Sample:
    """Foreground up to its share of the sample, and background for the rest."""
    background = valid & (iou >= train.BG_THRESH_LO) & (iou < train.BG_THRESH_HI)
    return sample(iou >= train.FG_THRESH, background, keys, train.BATCH_SIZE_PER_IM, max_foreground(train))


def max_foreground(train: TrainConfig) -> int:
    return round(train.FG_FRACTION * train.BATCH_SIZE_PER_IM)


def label_rois(
    candidates: Candidates, matches: Matches, drawn: Sample, batch: Batch, box_iou: float, offset: int
) -> RoiTargets:
    """A foreground RoI gets its object's class. One that overlaps it by `box_iou` or more learns its box."""
    rois = box_ops.take(candidates.boxes, drawn.indices)
    gt_index, iou = matches.gt_index.gather(1, drawn.indices), matches.iou.gather(1, drawn.indices)
    classes = batch.gt_labels.gather(1, gt_index)
    gt_boxes = box_ops.take(batch.gt_boxes, gt_index)
    return RoiTargets(
        rois=to_input_pixels(rois, batch, offset),
        original_rois=rois,
        valid=drawn.valid,
        labels=classes * drawn.is_foreground,
        gt_index=gt_index,
        iou=iou,
        gt_boxes=gt_boxes,
        box_labels=classes * ((iou >= box_iou) & drawn.valid),
        deltas=box_ops.encode(rois, gt_boxes),
    )


def relabel_rois(
    boxes: Tensor, valid: Tensor, batch: Batch, least_iou: float, offset: int, kernels: Kernels = PLAIN
) -> RoiTargets:
    """Targets for a sample that has moved to `boxes`, in the image's original pixels. It keeps its order."""
    valid = valid & (box_ops.sides(boxes) > 0).all(2)
    matches = kernels.match(boxes, valid, batch.gt_boxes, batch.gt_valid)
    places = torch.arange(boxes.shape[1], device=boxes.device)
    everything = Sample(places.expand_as(valid), matches.iou >= least_iou, valid)
    return label_rois(Candidates(boxes, valid, places), matches, everything, batch, least_iou, offset)


def candidates_of(proposals: Proposals, batch: Batch, jittered: int, offset: int) -> Candidates:
    """The objects' own boxes join the proposals, so that the head has foreground to learn from at the first step."""
    boxes, valid = to_original_pixels(proposals.boxes, batch, offset), proposals.valid
    if jittered:
        boxes = torch.cat([_jittered_boxes(batch, jittered, offset), boxes], 1)
        valid = torch.cat([batch.gt_valid[:, :1].expand(-1, jittered), valid], 1)
    # Even ids for proposals and odd ones for objects, so that neither's padding renumbers the other.
    of_proposals = torch.arange(boxes.shape[1], device=boxes.device)
    of_objects = torch.arange(batch.gt_boxes.shape[1], device=boxes.device)
    ids = torch.cat([2 * of_proposals, 2 * of_objects + 1])
    return Candidates(torch.cat([boxes, batch.gt_boxes], 1), torch.cat([valid, batch.gt_valid], 1), ids)


def _jittered_boxes(batch: Batch, count: int, offset: int) -> Tensor:
    """Objects' boxes, each a little off, as [B, count, 4]. They stand in for a trained RPN's proposals."""
    draws = uniform(5 * count, batch.seeds + 1).unflatten(1, (count, 5))  # other draws than the anchors' and RoIs'
    picks = (draws[..., 0] * batch.gt_valid.sum(1, keepdim=True)).long()  # the real objects come first
    moves = (2 * draws[..., 1:] - 1) * _JITTER
    deltas = torch.cat([moves[..., :2], 2 * moves[..., 2:]], 2)  # a growth is shared between two edges
    boxes = box_ops.decode(box_ops.take(batch.gt_boxes, picks), deltas, max_log_growth=1)
    return box_ops.clip(boxes, batch.original_sizes[:, None], offset)
