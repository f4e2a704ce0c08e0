"""The second stage (Fast R-CNN section 2): what class is in each RoI, and a better box for each class."""

import torch
from torch import Tensor, nn

from rcnn_cli.config.conventions import Conventions
from rcnn_cli.config.model_schema import BoxHeadConfig, ModelConfig
from rcnn_cli.config.schema import TestConfig, TrainConfig
from rcnn_cli.model.backbone.resnet import ResNetDesign
from rcnn_cli.model.coordinates import to_original_pixels
from rcnn_cli.model.layers import Init, KernelModule, Linear, Norm, conv_stack, msra, normal
from rcnn_cli.model.losses import box_loss, class_loss, giou_loss, group_mean
from rcnn_cli.model.roi_heads.pooler import Pooler
from rcnn_cli.model.roi_heads.postprocess import select_detections
from rcnn_cli.model.roi_heads.targets import RoiTargets, roi_targets
from rcnn_cli.ops import boxes as box_ops
from rcnn_cli.ops.pyramid import Pyramid
from rcnn_cli.structures import Batch, Detections, Proposals

_WORTHLESS_IOU, _PERFECT_IOU = 0.4, 0.9  # under `TRAIN.SCORE_BY_IOU`, these are taught scores of 0 and 1


class FcTrunk(nn.Module):
    """Two fully connected layers (FPN section 4.2), or some `convs` and one."""

    def __init__(self, channels: int, options: BoxHeadConfig, convs: int, norm: Norm, init: Init | None) -> None:
        super().__init__()
        self.convs = conv_stack(channels, options.CONV_HEAD_DIM, convs, norm, msra)
        self.channels = options.MLP_HEAD_DIM
        flat = (options.CONV_HEAD_DIM if convs else channels) * options.ROI_XFORM_RESOLUTION**2
        self.fc6 = Linear(flat, self.channels, init)
        self.fc7 = None if convs else Linear(self.channels, self.channels, init)

    def forward(self, pooled: Tensor) -> Tensor:
        # Flattened as it lies in memory, by y, x and channel. Other tools put the channel first.
        x: Tensor = self.fc6(self.convs(pooled).permute(0, 2, 3, 1).flatten(1)).relu()
        return x if self.fc7 is None else torch.relu(self.fc7(x))


class Res5Trunk(nn.Module):
    """The ResNet's last stage, run on each RoI and averaged."""

    def __init__(self, design: ResNetDesign, options: BoxHeadConfig) -> None:
        super().__init__()
        self.res5 = design.stage(5, stride=options.ROI_XFORM_RESOLUTION // 7)
        self.channels = design.channels(5)

    def forward(self, pooled: Tensor) -> Tensor:
        return torch.mean(self.res5(pooled), (2, 3))


class BoxHead(KernelModule):
    """Pools each RoI, runs a trunk on it, and ends in the paper's two sibling layers."""

    delta_weights: Tensor
    score_threshold: Tensor  # a buffer, so that it has a name in an exported graph

    def __init__(
        self,
        pool: Pooler,
        trunk: FcTrunk | Res5Trunk,
        model: ModelConfig,
        train: TrainConfig,
        test: TestConfig,
        conventions: Conventions,
        max_log_growth: float,
        stage: int = 1,
    ) -> None:
        """A cascade's later `stage` has smaller deltas to learn, so their weights are that many times as large."""
        super().__init__()
        self.pool, self.trunk = pool, trunk
        self.train_config, self.test_config = train, test
        self.conventions, self.max_log_growth = conventions, max_log_growth
        boxes = 2 if model.CLS_AGNOSTIC_BBOX_REG else model.NUM_CLASSES  # the background has one, never used
        class_init, delta_init = (None, None) if conventions.torch_head_init else (normal(0.01), normal(0.001))
        self.classes = Linear(trunk.channels, model.NUM_CLASSES, class_init)
        self.deltas = Linear(trunk.channels, 4 * boxes, delta_init)
        self.register_buffer("delta_weights", stage * torch.tensor(model.BBOX_REG_WEIGHTS), persistent=False)
        self.register_buffer("score_threshold", torch.tensor([test.SCORE_THRESH]), persistent=False)

    def forward(self, pyramid: Pyramid, rois: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [B, R, K] and weighted deltas [B, R, K or 2, 4]."""
        features = self.kernels.on_rows(self.trunk, valid, self.pool(pyramid, rois)).float()
        return self.classes(features), self.deltas(features).unflatten(2, (-1, 4))

    def targets(self, proposals: Proposals, batch: Batch) -> RoiTargets:
        return roi_targets(proposals, batch, self.train_config, self.conventions.offset, self.kernels)

    def losses(self, pyramid: Pyramid, targets: RoiTargets, batch: Batch) -> dict[str, Tensor]:
        logits, deltas = self(pyramid, targets.rois, targets.valid)
        return self.losses_of(logits, deltas, targets)

    def losses_of(self, logits: Tensor, deltas: Tensor, targets: RoiTargets) -> dict[str, Tensor]:
        """Fast R-CNN's equation 1: cross-entropy for every RoI's class, and a box loss for those on an object."""
        classes = targets.labels.maximum(targets.box_labels)  # an RoI may learn its class, its box or both
        deltas = box_ops.take(deltas, classes.clamp(max=deltas.shape[2] - 1)[..., None])[:, :, 0]
        class_errors = class_loss(logits, targets.labels, self._soft_label(deltas, targets), targets.valid)
        sampled = targets.valid.sum(1)
        group = self.train_config.IMS_PER_BATCH
        return {
            "loss_cls": group_mean(class_errors, sampled, group),
            "loss_bbox": group_mean(self._box_errors(deltas, targets), sampled, group),
        }

    def _box_errors(self, deltas: Tensor, targets: RoiTargets) -> Tensor:
        """The paper's smooth L1, unless `TRAIN.GIOU_WEIGHT` replaces it."""
        learns_box = targets.box_labels > 0
        if weight := self.train_config.GIOU_WEIGHT:
            return weight * giou_loss(self._decode(targets.original_rois, deltas), targets.gt_boxes, learns_box)
        return box_loss(deltas, targets.deltas * self.delta_weights, learns_box, self.conventions.box_beta)

    def _soft_label(self, deltas: Tensor, targets: RoiTargets) -> Tensor | float:
        """The target for the true class: 1 in the paper. `TRAIN.SCORE_BY_IOU` lowers it for a box that fits badly."""
        if not self.train_config.SCORE_BY_IOU:
            return 1.0
        iou = box_ops.iou(self._decode(targets.original_rois, deltas.detach()), targets.gt_boxes)
        return ((iou - _WORTHLESS_IOU) / (_PERFECT_IOU - _WORTHLESS_IOU)).clamp(0, 1)

    def _decode(self, rois: Tensor, deltas: Tensor) -> Tensor:
        return box_ops.decode(rois, deltas / self.delta_weights, self.max_log_growth)

    def detect(self, pyramid: Pyramid, proposals: Proposals, batch: Batch) -> Detections:
        return self.select(*self.scored_boxes(pyramid, proposals, batch))

    def scored_boxes(self, pyramid: Pyramid, proposals: Proposals, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each RoI's box for each class, as `decode_boxes` gives it, and its scores [B, R, K]."""
        logits, deltas = self(pyramid, proposals.boxes, proposals.valid)
        boxes = self.decode_boxes(proposals.boxes, deltas, batch, self.test_config.BBOX_REG)
        return boxes, logits.softmax(2) * proposals.valid[..., None]

    def select(self, boxes: Tensor, scores: Tensor) -> Detections:
        """Keep the best of the `scored_boxes`."""
        boxes = boxes.expand(-1, -1, scores.shape[2] - 1, -1).transpose(1, 2)  # [B, K - 1, R, 4]
        scores = scores[..., 1:].transpose(1, 2)
        return select_detections(boxes, scores, self.score_threshold, self.test_config, self.conventions, self.kernels)

    def decode_boxes(self, rois: Tensor, deltas: Tensor, batch: Batch, regress: bool = True) -> Tensor:
        """Each RoI's box for each class but the background, in the image's own pixels; unmoved unless `regress`."""
        offset = self.conventions.offset
        boxes = to_original_pixels(rois, batch, offset)[:, :, None]
        if regress:
            boxes = self._decode(boxes, deltas[:, :, 1:])
        return box_ops.clip(boxes, batch.original_sizes[:, None, None], offset)
