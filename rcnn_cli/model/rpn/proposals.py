"""From the RPN's prediction for every anchor to a short list of proposals."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rcnn_cli.model.anchors import Anchors
from rcnn_cli.model.coordinates import to_input_pixels
from rcnn_cli.ops import boxes as box_ops
from rcnn_cli.ops.kernels import PLAIN, Kernels
from rcnn_cli.structures import Batch, Proposals


class ProposalRules(NamedTuple):
    """How proposals are chosen. Training and testing each have their own."""

    before_nms: int  # kept a level; all, if 0
    after_nms: int  # kept an image
    nms_iou: float  # the largest overlap that does not suppress
    min_side: float  # in the image's original pixels
    clip_to_canvas: bool  # otherwise to the image
    max_log_growth: float
    offset: int  # see `Conventions`


def select_proposals(
    predicted: Tensor, anchors: Anchors, batch: Batch, rules: ProposalRules, kernels: Kernels = PLAIN
) -> Proposals:
    """Move each level's best anchors, thin them by NMS, and keep the best of all levels (Faster R-CNN section 3.3).

    `predicted` is [B, A, 5]: each anchor's objectness logit and its deltas.
    """
    offset = rules.offset
    indices, valid = best_of_each_level(predicted[..., 0], anchors.counts, rules.before_nms)  # [B, levels, N]
    chosen = box_ops.take(predicted, indices.flatten(1)).unflatten(1, indices.shape[1:])
    boxes = box_ops.decode(anchors.boxes[indices], chosen[..., 1:], rules.max_log_growth)
    bounds = _canvas_sizes(batch) if rules.clip_to_canvas else batch.sizes
    boxes = box_ops.clip(boxes, bounds[:, None, None], offset)

    original_sides = (box_ops.sides(boxes) - offset) / batch.scales[:, None, None] + offset
    kept = kernels.nms(boxes, valid & (original_sides >= rules.min_side).all(3), rules.nms_iou)

    logits = torch.where(kept, chosen[..., 0], -torch.inf).flatten(1)
    logits, best = logits.topk(min(rules.after_nms, logits.shape[1]), dim=1)
    kept = logits > -torch.inf
    return Proposals(torch.where(kept[..., None], box_ops.take(boxes.flatten(1, 2), best), 0), logits.sigmoid(), kept)


def best_of_each_level(scores: Tensor, counts: list[int], limit: int) -> tuple[Tensor, Tensor]:
    """The `limit` best of each level of `scores` [B, A], whose levels lie end to end and have `counts` anchors.

    Returns their indices and which of them are not padding, both [B, levels, limit].
    """
    # Traced for images of any size, a count is a symbol and no int. A plain limit keeps all later shapes fixed.
    if limit <= 0 or (isinstance(counts[0], int) and counts[0] < limit):
        limit = counts[0]
    indices, valid, start = [], [], 0
    places = torch.arange(limit, device=scores.device)
    for count in counts:
        best = scores[:, start : start + count].topk(min(limit, count), dim=1).indices
        indices.append(F.pad(best + start, (0, limit - best.shape[1])))
        valid.append(places < count)
        start += count
    return torch.stack(indices, 1), torch.stack(valid).expand(scores.shape[0], -1, -1)


def _canvas_sizes(batch: Batch) -> Tensor:
    height, width = batch.pixels.shape[2:]
    return torch.stack([torch.full_like(batch.sizes[:, 0], side) for side in (width, height)], 1)


def stored_proposals(batch: Batch, offset: int) -> Proposals:
    """The proposals that came from a file, resized as their images are."""
    boxes = to_input_pixels(batch.proposals, batch, offset)
    return Proposals(boxes, batch.has_proposal.float(), batch.has_proposal)
