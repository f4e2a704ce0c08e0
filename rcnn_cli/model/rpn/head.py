"""The region proposal network (Faster R-CNN section 3.1): for every anchor, is an object there, and where exactly?"""

import torch
import torch.nn.functional as F
from torch import Tensor

from rcnn_cli.config.conventions import Conventions, Divisor
from rcnn_cli.config.schema import TrainConfig
from rcnn_cli.model.anchors import AnchorGrid, Anchors
from rcnn_cli.model.layers import Conv, KernelModule, by_anchor, normal
from rcnn_cli.model.losses import box_loss, group_mean
from rcnn_cli.model.rpn.fast_head import predict_all, predict_at
from rcnn_cli.model.rpn.proposals import ProposalRules, select_proposals
from rcnn_cli.model.rpn.targets import AnchorRules, RpnTargets, rpn_targets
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
        conventions = self.conventions
        anchors = self.grid(*batch.pixels.shape[2:])
        targets = self.targets(anchors, batch)
        predicted = predict_at(self, pyramid, anchors, targets.indices)  # the sampled rows of `self(pyramid)`
        errors = F.binary_cross_entropy_with_logits(predicted[..., 0], targets.positive.float(), reduction="none")
        objectness_loss = torch.where(targets.valid, errors, 0).sum(1)
        regression_loss = box_loss(predicted[..., 1:], targets.deltas, targets.positive, conventions.rpn_beta)
        has_pyramid = self.grid.levels[0].number is not None
        divisor = conventions.objectness_divisor if has_pyramid else conventions.single_level_divisor
        return {
            "loss_rpn_cls": self._normalised(objectness_loss, targets, divisor),
            "loss_rpn_bbox": self._normalised(regression_loss, targets, conventions.rpn_box_divisor),
        }

    def _normalised(self, sums: Tensor, targets: RpnTargets, divisor: Divisor) -> Tensor:
        """Divide each image's loss by equation 1's number of anchors, which implementations count differently."""
        sampled = targets.valid.sum(1)
        match divisor:
            case "image":
                return group_mean(sums, sampled, 1)
            case "group":
                return group_mean(sums, sampled, self.train_config.IMS_PER_BATCH)
            case "quota":
                return group_mean(sums, torch.full_like(sampled, self.train_config.RPN_BATCH_SIZE_PER_IM), 1)

    @torch.no_grad()
    def propose(self, pyramid: Pyramid, batch: Batch, training: bool) -> Proposals:
        """No gradient flows back through the proposals: the paper's "approximate joint training" (section 3.2)."""
        anchors = self.grid(*batch.pixels.shape[2:])
        predicted = predict_all(self, pyramid)  # `self(pyramid)`
        rules = self.train_rules if training else self.test_rules
        return select_proposals(predicted, anchors, batch, rules, self.kernels)
