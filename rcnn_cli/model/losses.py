"""The loss functions, as a sum for each image, and how those sums become one number."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rcnn_cli.ops.boxes import area


def class_loss(logits: Tensor, labels: Tensor, soft_label: Tensor | float, valid: Tensor) -> Tensor:
    """Cross-entropy of `logits` [B, N, K], summed over those that are `valid` [B, N].

    The target gives the probability `soft_label` to the true class, 1 in the paper, and the rest to the background.
    """
    log_scores = logits.log_softmax(2)
    of_label = log_scores.gather(2, labels[..., None])[..., 0]
    of_background = log_scores[..., 0]
    return torch.where(valid, -soft_label * of_label - (1 - soft_label) * of_background, 0).sum(1)


def box_loss(deltas: Tensor, targets: Tensor, valid: Tensor, beta: float) -> Tensor:
    """Smooth L1 (Fast R-CNN equation 3) of `deltas` [B, N, 4], summed over those `valid` [B, N]."""
    errors = F.smooth_l1_loss(deltas, targets, reduction="none", beta=beta).sum(2)
    return torch.where(valid, errors, 0).sum(1)


def giou_loss(boxes: Tensor, targets: Tensor, valid: Tensor) -> Tensor:
    """1 - GIoU (Rezatofighi et al. 2019) of `boxes` [B, N, 4], summed over those `valid` [B, N].

    GIoU is the IoU less the empty share of the box around both, which still has a gradient where they do not touch.
    """
    low = torch.minimum(boxes, targets)
    high = torch.maximum(boxes, targets)
    width, height = (low[..., 2:] - high[..., :2]).clamp(min=0).unbind(-1)
    union = (area(boxes) + area(targets) - width * height).clamp(min=1e-6)
    hull = area(torch.cat([low[..., :2], high[..., 2:]], -1)).clamp(min=1e-6)
    return torch.where(valid, 2 - width * height / union - union / hull, 0).sum(1)


def group_mean(sums: Tensor, counts: Tensor, group: int) -> Tensor:
    """Divide `sums` [B] by `counts` [B] within each `group` of images, and average the groups.

    A group is what one of Detectron's GPUs held, so the result is the same however groups are spread over devices.
    """
    return (sums.view(-1, group).sum(1) / counts.view(-1, group).sum(1).clamp(min=1)).mean()
