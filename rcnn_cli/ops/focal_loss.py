"""RetinaNet's focal loss."""

import torch
import torch.nn.functional as F
from torch import Tensor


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
