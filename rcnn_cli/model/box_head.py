"""The second stage (Fast R-CNN section 2): what class is in each RoI, and a better box for each class."""

import torch
from torch import Tensor, nn

from rcnn_cli.config.parts import BOX_HEADS
from rcnn_cli.config.schema import Config
from rcnn_cli.data.batches import Batch
from rcnn_cli.model.detections import Detections, select_detections
from rcnn_cli.model.layers import Init, Linear, Part, conv_stack, msra, normal, xavier
from rcnn_cli.model.pooler import Pooler
from rcnn_cli.model.resnet import stage, stage_channels
from rcnn_cli.model.targets import Proposals, RoiTargets
from rcnn_cli.ops import boxes as box_ops
from rcnn_cli.ops.losses import box_loss, class_loss, giou_loss, group_mean
from rcnn_cli.ops.pyramid import Pyramid


class FcTrunk(nn.Module):
    """Two fully connected layers, or some convolutions and one."""

    def __init__(self, config: Config, channels: int) -> None:
        super().__init__()
        options, kind = config.FAST_RCNN, BOX_HEADS[config.FAST_RCNN.ROI_BOX_HEAD]
        count = options.NUM_STACKED_CONVS if kind.convs is None else kind.convs
        self.convs = conv_stack(
            channels, options.CONV_HEAD_DIM, count, config.GROUP_NORM if kind.group_norm else None, msra
        )
        self.channels, init = options.MLP_HEAD_DIM, _unless_torch(xavier, config)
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


def _certainty(iou: Tensor) -> Tensor:
    """The score to teach for a box that fits so well. NMS then keeps the best box, and not merely a sure class."""
    return ((iou - 0.4) / 0.5).clamp(0, 1)


class BoxHead(Part):
    delta_weights: Tensor
    score_threshold: Tensor  # a buffer, so that it has a name in an exported graph

    def __init__(self, config: Config, channels: int) -> None:
        super().__init__()
        self.config, model = config, config.MODEL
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
        """Fast R-CNN's equation 1. `TRAIN.GIOU_WEIGHT` and `TRAIN.SCORE_BY_IOU` each swap a term for a later one."""
        config, train = self.config, self.config.TRAIN
        logits, deltas = self(pyramid, targets.rois, targets.valid)
        deltas = box_ops.take(deltas, targets.box_labels.clamp(max=deltas.shape[2] - 1)[..., None])[:, :, 0]
        boxes = box_ops.decode(targets.own_rois, deltas / self.delta_weights, config.BBOX_XFORM_CLIP)
        learns_box = targets.box_labels > 0
        if train.GIOU_WEIGHT:
            box_errors = train.GIOU_WEIGHT * giou_loss(boxes, targets.gt_boxes, learns_box)
        else:
            box_errors = box_loss(deltas, targets.deltas * self.delta_weights, learns_box, config.conventions.box_beta)
        certainty = _certainty(box_ops.iou(boxes.detach(), targets.gt_boxes)) if train.SCORE_BY_IOU else 1.0
        class_errors, sampled = class_loss(logits, targets.labels, certainty, targets.valid), targets.valid.sum(1)
        return {
            "loss_cls": group_mean(class_errors, sampled, train.IMS_PER_BATCH),
            "loss_bbox": group_mean(box_errors, sampled, train.IMS_PER_BATCH),
        }

    def detect(self, pyramid: Pyramid, proposals: Proposals, batch: Batch) -> Detections:
        logits, deltas = self(pyramid, proposals.boxes, proposals.valid)
        scores = logits.softmax(2) * proposals.valid[..., None]
        boxes = self.moved(proposals.boxes, deltas, batch).expand(-1, -1, scores.shape[2] - 1, -1)
        return select_detections(
            boxes.transpose(1, 2), scores[..., 1:].transpose(1, 2), self.score_threshold, self.config, self.kernels.nms
        )

    def moved(self, rois: Tensor, deltas: Tensor, batch: Batch) -> Tensor:
        """Each RoI's box for each class but the background, in the picture's own pixels."""
        config, offset = self.config, self.config.conventions.offset
        boxes = box_ops.rescale(rois, 1 / batch.scales[:, None], offset)[:, :, None]
        if config.TEST.BBOX_REG:
            boxes = box_ops.decode(boxes, deltas[:, :, 1:] / self.delta_weights, config.BBOX_XFORM_CLIP)
        return box_ops.clip(boxes, batch.own_sizes[:, None, None], offset)
