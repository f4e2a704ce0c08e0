"""Two refinements of NMS that Detectron offers at test time: soft-NMS (Bodla et al. 2017) and box voting (Gidaris and
Komodakis 2015). Both work on many lists at once, and mark an absent box by a score of 0.
"""

import torch
from torch import Tensor

from rcnn_cli.config.schema import BoxVoteConfig, SoftNmsConfig
from rcnn_cli.ops.boxes import iou, take


def soft_nms(
    boxes: Tensor, scores: Tensor, count: int, options: SoftNmsConfig, threshold: float, floor: float = 1e-4
) -> tuple[Tensor, Tensor]:
    """Pick `count` of `boxes` [..., N, 4] by soft-NMS. Return their indices and decayed scores, both [..., count]."""
    picks, picked_scores = [], []
    for _ in range(count):
        score, pick = scores.max(-1, keepdim=True)
        picks.append(pick)
        picked_scores.append(score)
        overlap = iou(take(boxes, pick), boxes)
        scores = scores.scatter(-1, pick, 0) * _decay(overlap, options, threshold)
        scores = torch.where((overlap > 0) & (scores < floor), 0, scores)
    return torch.cat(picks, -1), torch.cat(picked_scores, -1)


def _decay(overlap: Tensor, options: SoftNmsConfig, threshold: float) -> Tensor:
    match options.METHOD:
        case "gaussian":
            return (-overlap.square() / options.SIGMA).exp()
        case "linear":
            return torch.where(overlap > threshold, 1 - overlap, 1)
        case "hard":
            return overlap <= threshold


def vote(
    kept: Tensor, kept_scores: Tensor, boxes: Tensor, scores: Tensor, options: BoxVoteConfig
) -> tuple[Tensor, Tensor]:
    """Move each of `kept` [..., M, 4] to the score-weighted mean of the `boxes` [..., N, 4] that overlap it enough.

    Return the moved boxes, and their new scores by `SCORING_METHOD`.
    """
    overlap = iou(kept[..., None, :], boxes[..., None, :, :])  # [..., M, N]
    scores = scores[..., None, :]
    votes = ((overlap >= options.VOTE_TH) & (scores > 0)).float()

    def mean(values: Tensor, weights: Tensor = votes) -> Tensor:
        return (values * weights).sum(-1) / weights.sum(-1).clamp(min=1e-30)

    moved = torch.stack([mean(coordinate[..., None, :], votes * scores) for coordinate in boxes.unbind(-1)], -1)
    beta = options.SCORING_METHOD_BETA
    rescored = {
        "ID": lambda: kept_scores,
        "AVG": lambda: mean(scores),
        "IOU_AVG": lambda: mean(scores, votes * overlap),
        "GENERALIZED_AVG": lambda: mean(scores**beta) ** (1 / beta),
        "QUASI_SUM": lambda: mean(scores) * votes.sum(-1).clamp(min=1) ** (1 - beta),
        "TEMP_AVG": lambda: mean((scores.logit(1e-7) / beta).sigmoid()),
    }[options.SCORING_METHOD]()
    return moved, torch.where(kept_scores > 0, rescored, 0)
