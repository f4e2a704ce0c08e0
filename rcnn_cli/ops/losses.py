"""The loss functions, as a sum for each image, and how those sums become one number."""

import torch
import torch.nn.functional as F
from torch import Tensor


def box_loss(deltas: Tensor, targets: Tensor, counted: Tensor, beta: float) -> Tensor:
    """Smooth L1 (Fast R-CNN equation 3) of `deltas` [B, N, 4], summed over those `counted` [B, N]."""
    errors = F.smooth_l1_loss(deltas, targets, reduction="none", beta=beta).sum(2)
    return torch.where(counted, errors, 0).sum(1)


def focal_loss(logits: Tensor, labels: Tensor, counted: Tensor, alpha: float, gamma: float) -> Tensor:
    """RetinaNet's equation 5 for `logits` [B, A, K - 1] and `labels` [B, A], summed over those `counted` [B, A]."""

    def of_mistake(odds: Tensor) -> Tensor:
        """Cross-entropy, discounted as the log `odds` of the wrong answer fall."""
        return F.softplus(odds) * odds.sigmoid() ** gamma

    # All but a few logits belong to an absent class. So take every one as such, and correct the few.
    logits = logits.float()
    true = logits.gather(2, (labels - 1).clamp(min=0)[..., None])[..., 0]
    correction = torch.where(labels > 0, alpha * of_mistake(-true) - (1 - alpha) * of_mistake(true), 0)
    return torch.where(counted, (1 - alpha) * of_mistake(logits).sum(2) + correction, 0).sum(1)


def group_mean(sums: Tensor, counts: Tensor, group: int) -> Tensor:
    """Divide `sums` [B] by `counts` [B] within each `group` of images, and average the groups.

    A group is what one of Detectron's GPUs held, so the result is the same however groups are spread over devices.
    """
    return (sums.view(-1, group).sum(1) / counts.view(-1, group).sum(1).clamp(min=1)).mean()
