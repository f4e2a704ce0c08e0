"""From a score and a box for every RoI and class to an image's final detections."""

import torch
from torch import Tensor

from rcnn_cli.config.conventions import Conventions
from rcnn_cli.config.schema import TestConfig
from rcnn_cli.ops import boxes as box_ops
from rcnn_cli.ops.kernels import PLAIN, Kernels
from rcnn_cli.ops.nms import suppression_limit
from rcnn_cli.ops.soft_nms import soft_nms, vote
from rcnn_cli.structures import Detections


def best_detections(boxes: Tensor, scores: Tensor, labels: Tensor, count: int, top_score: Tensor) -> Detections:
    """The `count` best of `boxes` [B, N, 4], where a score of 0 marks a box that is out. Ties get no extra places."""
    scores, best = scores.topk(min(count, scores.shape[1]), dim=1)
    boxes = torch.where(scores[..., None] > 0, box_ops.take(boxes, best), 0)
    return Detections(boxes, scores, labels.gather(1, best), scores > 0, top_score, extras={})


def select_detections(
    boxes: Tensor,
    scores: Tensor,
    threshold: Tensor | float,
    test: TestConfig,
    conventions: Conventions,
    kernels: Kernels = PLAIN,
) -> Detections:
    """Threshold and thin each class's `boxes` [B, K - 1, R, 4] by their `scores` [B, K - 1, R], then keep the best."""
    top_score = scores.amax((1, 2))
    large_enough = (box_ops.sides(boxes) >= conventions.smallest_detection).all(3)
    scores = torch.where((scores > threshold) & large_enough, scores, 0)
    labels = torch.arange(1, scores.shape[1] + 1, device=scores.device)[:, None].expand_as(scores)
    if test.CLASS_AGNOSTIC_NMS:  # one list, in which each RoI has its likeliest class
        scores, best = scores.max(1, keepdim=True)
        boxes, labels = boxes.gather(1, best[..., None].expand(-1, -1, -1, 4)), best + 1
    count = min(test.DETECTIONS_PER_IM, scores.shape[2])  # no class can place more
    if test.SOFT_NMS.ENABLED:
        picks, kept_scores = soft_nms(boxes, scores, count, test.SOFT_NMS, test.NMS)
    else:
        scores, order = scores.sort(dim=2, descending=True)
        boxes, labels = box_ops.take(boxes, order), labels.gather(2, order)
        survives = kernels.nms(boxes, scores > 0, suppression_limit(test.NMS, conventions))
        kept_scores, picks = torch.where(survives, scores, 0).topk(count, dim=2)
    kept, labels = box_ops.take(boxes, picks), labels.gather(2, picks)
    if test.BBOX_VOTE.ENABLED:
        kept, kept_scores = vote(kept, kept_scores, boxes, scores, test.BBOX_VOTE)
    return best_detections(
        kept.flatten(1, 2), kept_scores.flatten(1), labels.flatten(1), test.DETECTIONS_PER_IM, top_score
    )
