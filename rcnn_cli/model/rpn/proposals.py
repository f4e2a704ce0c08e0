"""From the RPN's prediction for every anchor to a short list of proposals."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rcnn_cli.config.schema import Config, TestConfig, TrainConfig
from rcnn_cli.model.anchors import Anchors
from rcnn_cli.ops import boxes as box_ops
from rcnn_cli.ops.kernels import Nms
from rcnn_cli.ops.nms import suppression_limit
from rcnn_cli.structures import Batch, Proposals


def select_proposals(
    predicted: Tensor, anchors: Anchors, batch: Batch, limits: TrainConfig | TestConfig, config: Config, nms: Nms
) -> Proposals:
    """Move each level's best anchors, thin them by NMS, and keep the best of all levels (Faster R-CNN section 3.3)."""
    conventions, offset = config.conventions, config.conventions.offset
    indices, real = best_of_each_level(predicted[..., 0], anchors.counts, limits.RPN_PRE_NMS_TOP_N)  # [B, levels, N]
    chosen = box_ops.take(predicted, indices.flatten(1)).unflatten(1, indices.shape[1:])
    boxes = box_ops.decode(anchors.boxes[indices], chosen[..., 1:], config.BBOX_XFORM_CLIP)
    bounds = _canvas_sizes(batch) if isinstance(limits, TestConfig) and conventions.test_in_padding else batch.sizes
    boxes = box_ops.clip(boxes, bounds[:, None, None], offset)

    original_sides = (box_ops.sides(boxes) - offset) / batch.scales[:, None, None] + offset
    large_enough = (original_sides >= max(limits.RPN_MIN_SIZE, conventions.smallest_proposal)).all(3)
    kept = nms(boxes, real & large_enough, suppression_limit(limits.RPN_NMS_THRESH, conventions))

    count = limits.RPN_POST_NMS_TOP_N
    if isinstance(limits, TrainConfig) and conventions.shared_proposals and config.FPN.FPN_ON:
        # Detectron lets a GPU's images compete for this many. Here each has its share, whatever its batch-mates.
        count = max(1, count // min(limits.IMS_PER_BATCH, 2))
    logits = torch.where(kept, chosen[..., 0], -torch.inf).flatten(1)
    logits, best = logits.topk(min(count, logits.shape[1]), dim=1)
    valid = logits > -torch.inf
    return Proposals(torch.where(valid[..., None], box_ops.take(boxes.flatten(1, 2), best), 0), logits.sigmoid(), valid)


def best_of_each_level(scores: Tensor, counts: list[int], limit: int) -> tuple[Tensor, Tensor]:
    """Indices into `scores` [B, N], the levels end to end, as [B, levels, limit]; and which are not padding."""
    limit = min(limit, counts[0]) if limit > 0 else counts[0]
    indices, real, start = [], [], 0
    places = torch.arange(limit, device=scores.device)
    for count in counts:
        best = scores[:, start : start + count].topk(min(limit, count), dim=1).indices
        indices.append(F.pad(best + start, (0, limit - best.shape[1])))
        real.append(places < count)
        start += count
    return torch.stack(indices, 1), torch.stack(real).expand(scores.shape[0], -1, -1)


def _canvas_sizes(batch: Batch) -> Tensor:
    height, width = batch.pixels.shape[2:]
    return torch.stack([torch.full_like(batch.sizes[:, 0], side) for side in (width, height)], 1)


def stored_proposals(batch: Batch, offset: int) -> Proposals:
    """The proposals that came from a file, resized as their images are."""
    boxes = box_ops.rescale(batch.proposals, batch.scales[:, None], offset)
    return Proposals(boxes, batch.has_proposal.float(), batch.has_proposal)
