"""Cascade R-CNN (Cai and Vasconcelos 2018): several box heads in a row, each of which refines the last one's boxes.

A head improves most the boxes that are about as good as those it learnt from. So each stage learns from the stage
before, whose boxes are tighter than the proposals, and counts as foreground only those of a higher IoU (section 4).
The details are Detectron2's.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rcnn_cli.config.model_schema import BoxHeadConfig
from rcnn_cli.model.coordinates import to_input_pixels
from rcnn_cli.model.roi_heads.box_head import BoxHead
from rcnn_cli.model.roi_heads.pooler import Pooler
from rcnn_cli.model.roi_heads.targets import RoiTargets, relabel_rois
from rcnn_cli.ops import boxes as box_ops
from rcnn_cli.ops.pyramid import Pyramid
from rcnn_cli.structures import Batch, Proposals


class Cascade(BoxHead):
    """The first stage, which also runs the `later` ones. If there are none, it takes their turns itself."""

    def __init__(self, later: Sequence[BoxHead], ious: Sequence[float], **first: Any) -> None:
        """`ious` has the least IoU of the foreground for each stage after the first."""
        super().__init__(**first)
        self.later, self.ious = nn.ModuleList(later), ious

    def stages(self) -> list[BoxHead]:
        later: list[Any] = list(self.later) or [self] * len(self.ious)
        return [self, *later]

    def losses(self, pyramid: Pyramid, targets: RoiTargets, batch: Batch) -> dict[str, Tensor]:
        """Every stage learns from the same sample of RoIs, moved and labelled afresh. Their losses add up."""
        losses = []
        for stage, next_iou in zip(self.stages(), [*self.ious, None]):
            logits, deltas = stage(pyramid, targets.rois, targets.valid)
            losses.append(stage.losses_of(logits, deltas, targets))
            if next_iou is not None:
                boxes = _refined(stage, targets.rois, logits.detach(), deltas.detach(), batch)
                targets = relabel_rois(boxes, targets.valid, batch, next_iou, self.conventions.offset, self.kernels)
        return {name: torch.stack([each[name] for each in losses]).sum() for name in losses[0]}

    def scored_boxes(self, pyramid: Pyramid, proposals: Proposals, batch: Batch) -> tuple[Tensor, Tensor]:
        """The last stage's boxes, with the mean of all the stages' scores."""
        *earlier, last = self.stages()
        rois, scores = proposals.boxes, []
        for stage in earlier:
            logits, deltas = stage(pyramid, rois, proposals.valid)
            scores.append(logits.softmax(2))
            boxes = _refined(stage, rois, logits, deltas, batch)
            rois = to_input_pixels(boxes, batch, self.conventions.offset)
        logits, deltas = last(pyramid, rois, proposals.valid)
        mean = torch.stack([*scores, logits.softmax(2)]).mean(0)
        return last.decode_boxes(rois, deltas, batch, self.test_config.BBOX_REG), mean * proposals.valid[..., None]


def _refined(stage: BoxHead, rois: Tensor, logits: Tensor, deltas: Tensor, batch: Batch) -> Tensor:
    """Each RoI's box for its likeliest class, [B, R, 4] in the image's own pixels."""
    boxes = stage.decode_boxes(rois, deltas, batch)
    likeliest = logits[..., 1:].argmax(2, keepdim=True).clamp(max=boxes.shape[2] - 1)
    return box_ops.take(boxes, likeliest)[:, :, 0]


class CascadePooler(Pooler):
    """Passes back a share of the gradient, so that all the stages together pull on the pyramid as one head does."""

    head: BoxHeadConfig

    def forward(self, pyramid: Pyramid, rois: Tensor) -> Tensor:
        pooled = super().forward(pyramid, rois)
        if pooled.requires_grad:
            pooled.register_hook(lambda gradient: gradient / (1 + len(self.head.CASCADE_IOUS)))
        return pooled
