"""The region proposal network (Faster R-CNN section 3.1): for every anchor, is an object there, and where exactly?"""

import torch
import torch.nn.functional as F
from torch import Tensor

from rcnn_cli.config.schema import Config, TestConfig, TrainConfig
from rcnn_cli.model.anchors import AnchorGrid, AnchorPosition
from rcnn_cli.model.layers import Conv, KernelModule, by_anchor, normal
from rcnn_cli.model.losses import box_loss, group_mean
from rcnn_cli.model.rpn.proposals import select_proposals
from rcnn_cli.model.rpn.targets import rpn_targets
from rcnn_cli.ops import boxes as box_ops
from rcnn_cli.ops.pyramid import Pyramid
from rcnn_cli.structures import Batch, Proposals


class Rpn(KernelModule):
    """One small head, shared by all levels. A *prediction* is five numbers: the objectness logit, then four deltas."""

    def __init__(self, config: Config, channels: int) -> None:
        super().__init__()
        self.config = config
        self.grid = AnchorGrid(config)
        self.conv = Conv(channels, channels, 3, relu=True, init=normal(0.01))
        self.objectness = Conv(channels, self.grid.anchors_per_cell, 1, init=normal(0.01))
        self.deltas = Conv(channels, 4 * self.grid.anchors_per_cell, 1, init=normal(0.01))

    def forward(self, pyramid: Pyramid) -> Tensor:
        """The prediction for every anchor, [B, A, 5]."""
        maps = pyramid.maps[: len(self.grid.levels)]
        weight, bias = self._predictor(maps[0].dtype)
        used = bias.shape[0]
        weight = F.pad(weight, (0, 0, 0, -used % 8))[:, :, None, None]  # tensor cores take channels by the eight
        outputs = by_anchor([F.conv2d(self.conv(level), weight)[:, :used] for level in maps], used)
        return torch.flatten((outputs + bias.float()).unflatten(2, (-1, 5)), 1, 2)

    def forward_at_anchors(self, pyramid: Pyramid, place: AnchorPosition) -> Tensor:
        """The same for a few anchors [B, N], from the 3x3 patches under them.

        Only sampled anchors have a gradient, so this spares a backward pass over whole maps that are nearly all zeros.
        """
        patches = self._patches(pyramid, place).flatten(2)
        assert self.conv.bias is not None
        kernel = self.conv.weight.permute(0, 2, 3, 1).flatten(1)
        hidden = self.kernels.linear(patches, kernel.to(patches.dtype), self.conv.bias.to(patches.dtype)).relu()
        every_anchor = F.linear(hidden.float(), *self._predictor(torch.float32)).unflatten(2, (-1, 5))
        return box_ops.take(every_anchor, place.in_cell[..., None])[:, :, 0]

    def _patches(self, pyramid: Pyramid, place: AnchorPosition) -> Tensor:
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
            objectness = getattr(self.objectness, name).view(self.grid.anchors_per_cell, 1, -1)
            deltas = getattr(self.deltas, name).view(self.grid.anchors_per_cell, 4, -1)
            return torch.cat([objectness, deltas], 1).flatten(0, 1).to(dtype)

        return joined("weight"), joined("bias")[:, 0]

    def losses(self, pyramid: Pyramid, batch: Batch) -> dict[str, Tensor]:
        """Faster R-CNN's equation 1."""
        config, conventions = self.config, self.config.conventions
        anchors = self.grid(*batch.pixels.shape[2:])
        targets = rpn_targets(anchors, batch, config, self.kernels.match, self.kernels.random_keys)
        if targets.indices.shape[1] <= max(1024, len(anchors.ids) // anchors.anchors_per_cell):
            predicted = self.forward_at_anchors(pyramid, anchors.locate(targets.indices))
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
    def propose(self, pyramid: Pyramid, batch: Batch, limits: TrainConfig | TestConfig) -> Proposals:
        anchors = self.grid(*batch.pixels.shape[2:])
        return select_proposals(self(pyramid), anchors, batch, limits, self.config, self.kernels.nms)
