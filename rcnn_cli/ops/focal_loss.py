"""RetinaNet's focal loss."""

import torch
import torch.nn.functional as F
from torch import Tensor


def focal_loss(logits: Tensor, labels: Tensor, valid: Tensor, alpha: float, gamma: float) -> Tensor:
    """Return each image's focal loss [B] (RetinaNet equation 5), summed over the anchors that are `valid` [B, A].

    `logits` is [B, A, K - 1], and `labels` is [B, A] with 0 for background.
    """

    def focal_term(odds: Tensor) -> Tensor:
        """Return the focal term, cross-entropy times (1 - p_t) ** gamma, from the log `odds` of the wrong answer."""
        return F.softplus(odds) * odds.sigmoid() ** gamma

    # Nearly all targets are 0. So compute the loss as if all were, then correct the one logit of each positive anchor.
    logits = logits.float()
    true = logits.gather(2, (labels - 1).clamp(min=0)[..., None])[..., 0]
    correction = torch.where(labels > 0, alpha * focal_term(-true) - (1 - alpha) * focal_term(true), 0)
    return torch.where(valid, (1 - alpha) * focal_term(logits).sum(2) + correction, 0).sum(1)
