"""The second stage (Fast R-CNN section 2): what class is in each RoI, and a better box for each class."""

import torch
from torch import Tensor, nn

from rcnn_cli.config.architectures import BOX_HEADS
from rcnn_cli.config.schema import Config
from rcnn_cli.model.backbone.resnet import stage, stage_channels
from rcnn_cli.model.layers import Init, KernelModule, Linear, conv_stack, msra, normal, xavier
from rcnn_cli.model.losses import box_loss, class_loss, giou_loss, group_mean
from rcnn_cli.model.roi_heads.pooler import Pooler
from rcnn_cli.model.roi_heads.postprocess import select_detections
from rcnn_cli.model.roi_heads.targets import RoiTargets
from rcnn_cli.ops import boxes as box_ops
from rcnn_cli.ops.pyramid import Pyramid
from rcnn_cli.structures import Batch, Detections, Proposals

_WORTHLESS_IOU, _PERFECT_IOU = 0.4, 0.9  # under `TRAIN.SCORE_BY_IOU`, these are taught scores of 0 and 1


class FcTrunk(nn.Module):
    """Two fully connected layers, or some convolutions and one."""

    def __init__(self, config: Config, channels: int) -> None:
        super().__init__()
        options = config.FAST_RCNN
        kind = BOX_HEADS[config.FAST_RCNN.ROI_BOX_HEAD]
        count = options.NUM_STACKED_CONVS if kind.convs is None else kind.convs
        norm = config.GROUP_NORM if kind.group_norm else None
        self.convs = conv_stack(channels, options.CONV_HEAD_DIM, count, norm, msra)
        self.channels = options.MLP_HEAD_DIM
        init = _unless_torch(xavier, config)
        flat = (options.CONV_HEAD_DIM if count else channels) * options.ROI_XFORM_RESOLUTION**2
        self.fc6 = Linear(flat, self.channels, init)
        self.fc7 = None if count else Linear(self.channels, self.channels, init)

    def forward(self, pooled: Tensor) -> Tensor:
        # Flattened as it lies in memory, by y, x and channel. Other tools put the channel first.
        x: Tensor = self.fc6(self.convs(pooled).permute(0, 2, 3, 1).flatten(1)).relu()
        return x if self.fc7 is None else torch.relu(self.fc7(x))


class Res5Trunk(nn.Module):
    """The ResNet's last stage, run on each RoI and averaged."""

    def __init__(self, config: Config, channels: int) -> None:
        super().__init__()
        self.res5 = stage(config, 5, stride=config.FAST_RCNN.ROI_XFORM_RESOLUTION // 7)
        self.channels = stage_channels(config, 5)

    def forward(self, pooled: Tensor) -> Tensor:
        return torch.mean(self.res5(pooled), (2, 3))


def _unless_torch(init: Init, config: Config) -> Init | None:
    return None if config.conventions.torch_head_init else init


class BoxHead(KernelModule):
    delta_weights: Tensor
    score_threshold: Tensor  # a buffer, so that it has a name in an exported graph

    def __init__(self, config: Config, channels: int) -> None:
        super().__init__()
        self.config = config
        model = config.MODEL
        self.pool = Pooler(config, config.FAST_RCNN)
        self.trunk = (Res5Trunk if BOX_HEADS[config.FAST_RCNN.ROI_BOX_HEAD].is_res5 else FcTrunk)(config, channels)
        boxes = 2 if model.CLS_AGNOSTIC_BBOX_REG else model.NUM_CLASSES  # the background has one, never used
        self.classes = Linear(self.trunk.channels, model.NUM_CLASSES, _unless_torch(normal(0.01), config))
        self.deltas = Linear(self.trunk.channels, 4 * boxes, _unless_torch(normal(0.001), config))
        self.register_buffer("delta_weights", torch.tensor(model.BBOX_REG_WEIGHTS), persistent=False)
        self.register_buffer("score_threshold", torch.tensor([config.TEST.SCORE_THRESH]), persistent=False)

    def forward(self, pyramid: Pyramid, rois: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [B, R, K] and weighted deltas [B, R, K or 2, 4]."""
        features = self.kernels.on_rows(self.trunk, valid, self.pool(pyramid, rois)).float()
        return self.classes(features), self.deltas(features).unflatten(2, (-1, 4))

    def losses(self, pyramid: Pyramid, targets: RoiTargets) -> dict[str, Tensor]:
        """Fast R-CNN's equation 1: cross-entropy for the class, and for an object, an error of that class's box."""
        logits, deltas = self(pyramid, targets.rois, targets.valid)
        classes = targets.labels.maximum(targets.box_labels)  # an RoI may learn its class, its box or both
        deltas = box_ops.take(deltas, classes.clamp(max=deltas.shape[2] - 1)[..., None])[:, :, 0]
        class_errors = class_loss(logits, targets.labels, self._soft_label(deltas, targets), targets.valid)
        sampled = targets.valid.sum(1)
        group = self.config.TRAIN.IMS_PER_BATCH
        return {
            "loss_cls": group_mean(class_errors, sampled, group),
            "loss_bbox": group_mean(self._box_errors(deltas, targets), sampled, group),
        }

    def _box_errors(self, deltas: Tensor, targets: RoiTargets) -> Tensor:
        """The paper's smooth L1, unless `TRAIN.GIOU_WEIGHT` replaces it."""
        learns_box = targets.box_labels > 0
        if weight := self.config.TRAIN.GIOU_WEIGHT:
            return weight * giou_loss(self._decode(targets.original_rois, deltas), targets.gt_boxes, learns_box)
        return box_loss(deltas, targets.deltas * self.delta_weights, learns_box, self.config.conventions.box_beta)

    def _soft_label(self, deltas: Tensor, targets: RoiTargets) -> Tensor | float:
        """The score to teach: the paper's 1, or less the worse the box fits, so that NMS keeps the best box."""
        if not self.config.TRAIN.SCORE_BY_IOU:
            return 1.0
        iou = box_ops.iou(self._decode(targets.original_rois, deltas.detach()), targets.gt_boxes)
        return ((iou - _WORTHLESS_IOU) / (_PERFECT_IOU - _WORTHLESS_IOU)).clamp(0, 1)

    def _decode(self, rois: Tensor, deltas: Tensor) -> Tensor:
        return box_ops.decode(rois, deltas / self.delta_weights, self.config.BBOX_XFORM_CLIP)

    def detect(self, pyramid: Pyramid, proposals: Proposals, batch: Batch) -> Detections:
        logits, deltas = self(pyramid, proposals.boxes, proposals.valid)
        scores = logits.softmax(2) * proposals.valid[..., None]
        boxes = self.decode_boxes(proposals.boxes, deltas, batch).expand(-1, -1, scores.shape[2] - 1, -1)
        boxes = boxes.transpose(1, 2)  # [B, K - 1, R, 4]
        scores = scores[..., 1:].transpose(1, 2)
        return select_detections(boxes, scores, self.score_threshold, self.config, self.kernels.nms)

    def decode_boxes(self, rois: Tensor, deltas: Tensor, batch: Batch) -> Tensor:
        """Each RoI's box for each class but the background, in the image's own pixels."""
        offset = self.config.conventions.offset
        boxes = box_ops.rescale(rois, 1 / batch.scales[:, None], offset)[:, :, None]
        if self.config.TEST.BBOX_REG:
            boxes = self._decode(boxes, deltas[:, :, 1:])
        return box_ops.clip(boxes, batch.original_sizes[:, None, None], offset)
