"""The region proposal network (Faster R-CNN section 3.1): for every anchor, is an object there, and where exactly?"""

import torch
import torch.nn.functional as F
from torch import Tensor

from rcnn_cli.config.conventions import Conventions
from rcnn_cli.config.schema import TrainConfig
from rcnn_cli.model.anchors import AnchorGrid, AnchorPosition, Anchors
from rcnn_cli.model.layers import Conv, KernelModule, by_anchor, is_hooked, normal
from rcnn_cli.model.losses import box_loss, group_mean
from rcnn_cli.model.rpn.proposals import ProposalRules, select_proposals
from rcnn_cli.model.rpn.targets import AnchorRules, RpnTargets, rpn_targets
from rcnn_cli.ops import boxes as box_ops
from rcnn_cli.ops.pyramid import Pyramid
from rcnn_cli.structures import Batch, Proposals


class Rpn(KernelModule):
    """One small head, shared by all levels. A *prediction* is five numbers: the objectness logit, then four deltas."""

    def __init__(
        self,
        channels: int,
        grid: AnchorGrid,
        anchor_rules: AnchorRules,
        train_rules: ProposalRules,
        test_rules: ProposalRules,
        train: TrainConfig,
        conventions: Conventions,
    ) -> None:
        super().__init__()
        self.grid, self.anchor_rules, self.train_rules, self.test_rules = grid, anchor_rules, train_rules, test_rules
        self.train_config, self.conventions = train, conventions
        self.conv = Conv(channels, channels, 3, relu=True, init=normal(0.01))
        self.objectness = Conv(channels, grid.anchors_per_cell, 1, init=normal(0.01))
        self.deltas = Conv(channels, 4 * grid.anchors_per_cell, 1, init=normal(0.01))

    def forward(self, pyramid: Pyramid) -> Tensor:
        """The prediction for every anchor, [B, A, 5], as the paper's figure 3 has it."""
        hidden = [self.conv(level) for level in pyramid.maps[: len(self.grid.levels)]]
        objectness = by_anchor([self.objectness(level) for level in hidden], 1)
        deltas = by_anchor([self.deltas(level) for level in hidden], 4)
        return torch.cat([objectness, deltas], 2).float()

    def targets(self, anchors: Anchors, batch: Batch) -> RpnTargets:
        return rpn_targets(anchors, batch, self.anchor_rules, self.train_config, self.kernels)

    def losses(self, pyramid: Pyramid, batch: Batch) -> dict[str, Tensor]:
        """Faster R-CNN's equation 1, over the sampled anchors."""
        train, conventions = self.train_config, self.conventions
        anchors = self.grid(*batch.pixels.shape[2:])
        targets = self.targets(anchors, batch)
        predicted = self._predict_sampled(pyramid, anchors, targets.indices)
        errors = F.binary_cross_entropy_with_logits(predicted[..., 0], targets.positive.float(), reduction="none")
        objectness = torch.where(targets.valid, errors, 0).sum(1)
        boxes = box_loss(predicted[..., 1:], targets.deltas, targets.positive, conventions.rpn_beta)

        # The implementations differ in what they divide these sums by. See `Divisor`.
        sampled = targets.valid.sum(1)
        quota = torch.full_like(sampled, train.RPN_BATCH_SIZE_PER_IM)
        divisors = {"image": (sampled, 1), "group": (sampled, train.IMS_PER_BATCH), "quota": (quota, 1)}
        has_pyramid = self.grid.levels[0].number is not None
        for_objectness = conventions.objectness_divisor if has_pyramid else conventions.single_level_divisor
        return {
            "loss_rpn_cls": group_mean(objectness, *divisors[for_objectness]),
            "loss_rpn_bbox": group_mean(boxes, *divisors[conventions.rpn_box_divisor]),
        }

    @torch.no_grad()
    def propose(self, pyramid: Pyramid, batch: Batch, training: bool) -> Proposals:
        """No gradient flows back through the proposals: the paper's "approximate joint training" (section 3.2)."""
        anchors = self.grid(*batch.pixels.shape[2:])
        rules = self.train_rules if training else self.test_rules
        return select_proposals(self._predict(pyramid), anchors, batch, rules, self.kernels)

    # The rest computes what `forward` does, only faster.

    def _predict(self, pyramid: Pyramid) -> Tensor:
        predicted: Tensor = self(pyramid) if is_hooked(self) else self.forward_fused(pyramid)
        return predicted

    def _predict_sampled(self, pyramid: Pyramid, anchors: Anchors, indices: Tensor) -> Tensor:
        patches_outweigh_maps = indices.shape[1] > max(1024, len(anchors.ids) // anchors.anchors_per_cell)
        if patches_outweigh_maps or is_hooked(self):
            return box_ops.take(self._predict(pyramid), indices)
        return self.forward_at_anchors(pyramid, anchors.locate(indices))

    def forward_fused(self, pyramid: Pyramid) -> Tensor:
        """`forward`, with both 1x1 convolutions as one, so that the hidden map is read once."""
        maps = pyramid.maps[: len(self.grid.levels)]
        weight, bias = self._joined_predictor(maps[0].dtype)
        used = bias.shape[0]
        weight = F.pad(weight, (0, 0, 0, -used % 8))[:, :, None, None]  # tensor cores take channels by the eight
        outputs = by_anchor([F.conv2d(self.conv(level), weight)[:, :used] for level in maps], used)
        return torch.flatten((outputs + bias.float()).unflatten(2, (-1, 5)), 1, 2)

    def forward_at_anchors(self, pyramid: Pyramid, at: AnchorPosition) -> Tensor:
        """`forward` for a few anchors [B, N], from the 3x3 patches under them.

        Only sampled anchors have a gradient, so this spares a backward pass over whole maps that are nearly all zeros.
        """
        patches = self._patches(pyramid, at).flatten(2)
        assert self.conv.bias is not None
        kernel = self.conv.weight.permute(0, 2, 3, 1).flatten(1)
        hidden = self.kernels.linear(patches, kernel.to(patches.dtype), self.conv.bias.to(patches.dtype)).relu()
        whole_cell = F.linear(hidden.float(), *self._joined_predictor(torch.float32)).unflatten(2, (-1, 5))
        return box_ops.take(whole_cell, at.in_cell[..., None])[:, :, 0]

    def _patches(self, pyramid: Pyramid, at: AnchorPosition) -> Tensor:
        """What a padded 3x3 convolution sees at each cell, [B, N, 3, 3, C]. It is RoIAlign with one cell in a bin."""
        centres = torch.stack([at.x, at.y], 2)
        patches = self.kernels.roi_align(pyramid, torch.cat([centres - 1.5, centres + 1.5], 2), at.level, 3, 1)
        # RoIAlign repeats a map's edge, where a convolution pads with zeros.
        near = centres[..., None] + torch.arange(-1, 2, device=centres.device)  # [B, N, xy, 3]
        on_map = (near >= 0) & (near < pyramid.sizes(at.level)[..., None])
        return patches * (on_map[:, :, 1, :, None] & on_map[:, :, 0, None, :])[..., None]

    def _joined_predictor(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The matrix and bias of both 1x1 convolutions, with each anchor's five rows together."""

        def joined(name: str) -> Tensor:
            objectness = getattr(self.objectness, name).view(self.grid.anchors_per_cell, 1, -1)
            deltas = getattr(self.deltas, name).view(self.grid.anchors_per_cell, 4, -1)
            return torch.cat([objectness, deltas], 1).flatten(0, 1).to(dtype)

        return joined("weight"), joined("bias")[:, 0]
