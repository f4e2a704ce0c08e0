"""The region proposal network (Faster R-CNN section 3.1): for every anchor, is an object there, and where exactly?"""

import torch
import torch.nn.functional as F
from torch import Tensor

from rcnn_cli.config.schema import Config, Test, Train
from rcnn_cli.data.batches import Batch
from rcnn_cli.model.layers import Conv, Part, by_anchor, normal
from rcnn_cli.model.targets import Proposals, rpn_targets
from rcnn_cli.ops import boxes as box_ops
from rcnn_cli.ops.anchors import AnchorGrid, Anchors, Place
from rcnn_cli.ops.kernels import Nms
from rcnn_cli.ops.losses import box_loss, group_mean
from rcnn_cli.ops.nms import suppression_limit
from rcnn_cli.ops.pyramid import Pyramid


class Rpn(Part):
    """One small head, shared by all levels. A *prediction* is five numbers: the objectness logit, then four deltas."""

    def __init__(self, config: Config, channels: int) -> None:
        super().__init__()
        self.config = config
        self.grid = AnchorGrid(config)
        self.conv = Conv(channels, channels, 3, relu=True, init=normal(0.01))
        self.objectness = Conv(channels, self.grid.slots, 1, init=normal(0.01))
        self.deltas = Conv(channels, 4 * self.grid.slots, 1, init=normal(0.01))

    def forward(self, pyramid: Pyramid) -> Tensor:
        """The prediction for every anchor, [B, A, 5]."""
        maps = pyramid.maps[: len(self.grid.levels)]
        weight, bias = self._predictor(maps[0].dtype)
        used = bias.shape[0]
        weight = F.pad(weight, (0, 0, 0, -used % 8))[:, :, None, None]  # tensor cores take channels by the eight
        outputs = by_anchor([F.conv2d(self.conv(level), weight)[:, :used] for level in maps], used)
        return torch.flatten((outputs + bias.float()).unflatten(2, (-1, 5)), 1, 2)

    def at(self, pyramid: Pyramid, place: Place) -> Tensor:
        """The same for a few anchors [B, N], from the 3x3 patches under them.

        Only sampled anchors have a gradient, so this spares a backward pass over whole maps that are nearly all zeros.
        """
        patches = self._patches(pyramid, place).flatten(2)
        assert self.conv.bias is not None
        kernel = self.conv.weight.permute(0, 2, 3, 1).flatten(1)
        hidden = self.kernels.linear(patches, kernel.to(patches.dtype), self.conv.bias.to(patches.dtype)).relu()
        every_slot = F.linear(hidden.float(), *self._predictor(torch.float32)).unflatten(2, (-1, 5))
        return box_ops.take(every_slot, place.slot[..., None])[:, :, 0]

    def _patches(self, pyramid: Pyramid, place: Place) -> Tensor:
        """What a padded 3x3 convolution sees at each place, [B, N, 3, 3, C]. It is RoIAlign with one cell in a bin."""
        centres = torch.stack([place.x, place.y], 2)
        patches = self.kernels.roi_align(pyramid, torch.cat([centres - 1.5, centres + 1.5], 2), place.level, 3, 1)
        # RoIAlign repeats a map's edge, where a convolution pads with zeros.
        near = centres[..., None] + torch.arange(-1, 2, device=centres.device)  # [B, N, xy, 3]
        on_map = (near >= 0) & (near < pyramid.sizes(place.level)[..., None])
        return patches * (on_map[:, :, 1, :, None] & on_map[:, :, 0, None, :])[..., None]

    def _predictor(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Both 1x1 convolutions as one matrix and bias, so that the hidden map is read once."""

        def joined(name: str) -> Tensor:
            objectness = getattr(self.objectness, name).view(self.grid.slots, 1, -1)
            deltas = getattr(self.deltas, name).view(self.grid.slots, 4, -1)
            return torch.cat([objectness, deltas], 1).flatten(0, 1).to(dtype)

        return joined("weight"), joined("bias")[:, 0]

    def losses(self, pyramid: Pyramid, batch: Batch) -> dict[str, Tensor]:
        """Faster R-CNN's equation 1."""
        config, conventions = self.config, self.config.conventions
        anchors = self.grid(*batch.pixels.shape[2:])
        targets = rpn_targets(anchors, batch, config, self.kernels.match, self.kernels.random_keys)
        if targets.indices.shape[1] <= max(1024, len(anchors.ids) // anchors.slots):
            predicted = self.at(pyramid, anchors.locate(targets.indices))
        else:  # the patches would outweigh the maps
            predicted = box_ops.take(self(pyramid), targets.indices)
        errors = F.binary_cross_entropy_with_logits(predicted[..., 0], targets.positive.float(), reduction="none")
        objectness = torch.where(targets.valid, errors, 0).sum(1)
        boxes = box_loss(predicted[..., 1:], targets.deltas, targets.positive, conventions.rpn_beta)

        sampled = targets.valid.sum(1)
        group = config.TRAIN.IMS_PER_BATCH
        quota = torch.full_like(sampled, config.TRAIN.RPN_BATCH_SIZE_PER_IM)
        divisors = {"image": (sampled, 1), "group": (sampled, group), "quota": (quota, 1)}
        for_objectness = conventions.objectness_divisor if config.FPN.FPN_ON else conventions.single_level_divisor
        return {
            "loss_rpn_cls": group_mean(objectness, *divisors[for_objectness]),
            "loss_rpn_bbox": group_mean(boxes, *divisors[conventions.rpn_box_divisor]),
        }

    @torch.no_grad()
    def propose(self, pyramid: Pyramid, batch: Batch, limits: Train | Test) -> Proposals:
        anchors = self.grid(*batch.pixels.shape[2:])
        return select_proposals(self(pyramid), anchors, batch, limits, self.config, self.kernels.nms)


def select_proposals(
    predicted: Tensor, anchors: Anchors, batch: Batch, limits: Train | Test, config: Config, nms: Nms
) -> Proposals:
    """Move each level's best anchors, thin them by NMS, and keep the best of all levels (Faster R-CNN section 3.3)."""
    conventions, offset = config.conventions, config.conventions.offset
    indices, real = best_of_each_level(predicted[..., 0], anchors.counts, limits.RPN_PRE_NMS_TOP_N)  # [B, levels, N]
    chosen = box_ops.take(predicted, indices.flatten(1)).unflatten(1, indices.shape[1:])
    boxes = box_ops.decode(anchors.boxes[indices], chosen[..., 1:], config.BBOX_XFORM_CLIP)
    bounds = _canvas_sizes(batch) if isinstance(limits, Test) and conventions.test_in_padding else batch.sizes
    boxes = box_ops.clip(boxes, bounds[:, None, None], offset)

    own_sides = (box_ops.sides(boxes) - offset) / batch.scales[:, None, None] + offset
    large_enough = (own_sides >= max(limits.RPN_MIN_SIZE, conventions.smallest_proposal)).all(3)
    kept = nms(boxes, real & large_enough, suppression_limit(limits.RPN_NMS_THRESH, conventions))

    count = limits.RPN_POST_NMS_TOP_N
    if isinstance(limits, Train) and conventions.shared_proposals and config.FPN.FPN_ON:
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
