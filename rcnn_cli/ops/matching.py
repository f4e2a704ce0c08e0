"""Matching candidates (anchors or proposals) to objects by IoU (Faster R-CNN section 3.1.2)."""

from typing import NamedTuple

import torch
from torch import Tensor

from rcnn_cli.ops.boxes import iou

_PAIRS_AT_ONCE = 1 << 21


class Matches(NamedTuple):
    iou: Tensor  # [B, N], each candidate's highest IoU with any object
    gt_index: Tensor  # [B, N], the index of that object: the first on a tie, and 0 if there is none
    is_best: Tensor  # [B, N], True if this candidate has the highest IoU for some object, ties included
    gt_iou: Tensor  # [B, G], each object's highest IoU with any candidate


def match(candidates: Tensor, eligible: Tensor, gt_boxes: Tensor, gt_valid: Tensor) -> Matches:
    """Match `candidates` [B, N, 4] to `gt_boxes` [B, G, 4]. Boxes that are not `eligible` or `gt_valid` have IoU 0.

    An object that overlaps nothing has no best candidate. In Detectron and torchvision, all of them tie for it.
    """
    # Storing each coordinate contiguously lets the arithmetic vectorise.
    candidates = torch.where(eligible[:, None], candidates.mT, 0).contiguous().mT[:, None]  # [B, 1, N, 4]
    gt_boxes = torch.where(gt_valid[..., None], gt_boxes, 0)
    best = torch.zeros_like(eligible, dtype=gt_boxes.dtype)
    gt_index = torch.zeros_like(eligible, dtype=torch.long)
    is_best = torch.zeros_like(eligible)
    gt_best = []
    step = max(1, _PAIRS_AT_ONCE // max(1, eligible.numel()))
    for start in range(0, gt_boxes.shape[1], step):
        overlaps = iou(candidates, gt_boxes[:, start : start + step, None])  # [B, step, N]
        gt_best.append(overlaps.amax(2))
        is_best |= (overlaps == torch.where(gt_best[-1] > 0, gt_best[-1], -1)[..., None]).any(1)
        value, index = overlaps.max(1)
        gt_index = torch.where(value > best, index + start, gt_index)
        best = torch.maximum(best, value)
    return Matches(best, gt_index, is_best, torch.cat(gt_best, 1))
