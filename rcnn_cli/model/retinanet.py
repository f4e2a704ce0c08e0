"""RetinaNet (Lin et al. 2017): one stage, which classifies and moves every anchor."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rcnn_cli.config.conventions import RetinaConventions
from rcnn_cli.config.schema import Config
from rcnn_cli.model.anchors import AnchorGrid, Anchors
from rcnn_cli.model.backbone.fpn import Neck
from rcnn_cli.model.backbone.interface import Backbone
from rcnn_cli.model.coordinates import to_input_pixels, to_original_pixels
from rcnn_cli.model.detector import Detector
from rcnn_cli.model.layers import Conv, by_anchor, conv_stack, msra, normal
from rcnn_cli.model.losses import box_loss, group_mean
from rcnn_cli.model.roi_heads.postprocess import best_detections
from rcnn_cli.model.rpn.proposals import best_of_each_level
from rcnn_cli.model.rpn.targets import AnchorRules, label_anchors
from rcnn_cli.ops import boxes as box_ops
from rcnn_cli.ops.kernels import PLAIN, Kernels
from rcnn_cli.ops.nms import suppression_limit
from rcnn_cli.structures import Batch, Detections


class RetinaTargets(NamedTuple):
    labels: Tensor  # [B, A], 0 for background
    valid: Tensor  # [B, A], not ignored
    deltas: Tensor  # [B, A, 4]
    positives: Tensor  # [B], what the losses are divided by


def retina_targets(
    anchors: Anchors, batch: Batch, rules: AnchorRules, conventions: RetinaConventions, kernels: Kernels = PLAIN
) -> RetinaTargets:
    """RetinaNet section 4.1: no sampling, since the focal loss discounts the easy negatives."""
    gt_boxes = to_input_pixels(batch.gt_boxes, batch, rules.offset)
    positive, negative, trained_positive, matches = label_anchors(
        anchors.boxes, gt_boxes, batch.gt_valid, batch.sizes, rules, kernels
    )
    return RetinaTargets(
        labels=torch.where(trained_positive, batch.gt_labels.gather(1, matches.gt_index), 0),
        valid=positive | negative,
        deltas=box_ops.encode(anchors.boxes, box_ops.take(gt_boxes, matches.gt_index)),
        positives=positive.sum(1) + conventions.extra_count,
    )


class RetinaNet(Detector):
    score_threshold: Tensor  # a buffer, so that it has a name in an exported graph

    def __init__(self, config: Config, body: Backbone, fpn: Neck, grid: AnchorGrid, anchor_rules: AnchorRules) -> None:
        super().__init__(config, body, fpn)
        options = config.RETINANET
        width = self.fpn.channels
        init = normal(0.01)
        self.grid, self.anchor_rules = grid, anchor_rules
        self.class_count = config.MODEL.NUM_CLASSES - 1  # the background has no logit
        self.box_count = self.class_count if options.CLASS_SPECIFIC_BBOX else 1
        tower = partial(
            conv_stack, width, width, options.NUM_CONVS, None, msra if options.TOWER_INIT == "MSRAFill" else init
        )
        self.class_tower = tower()
        self.box_tower = None if options.SHARE_CLS_BBOX_TOWER else tower()
        self.classes = Conv(width, self.grid.anchors_per_cell * self.class_count, 3, init=init)
        self.deltas = Conv(width, self.grid.anchors_per_cell * self.box_count * 4, 3, init=init)
        self.register_buffer("score_threshold", torch.tensor([options.INFERENCE_TH]), persistent=False)
        # Starting every score low keeps the background from swamping the first steps (section 3.3).
        nn.init.constant_(self.classes.get_parameter("bias"), -math.log(1 / options.PRIOR_PROB - 1))

    def predict(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Logits [B, A, K - 1] and deltas [B, A, 1 or K - 1, 4]."""
        logits, deltas = [], []
        for level in self.features(batch):
            hidden = self.class_tower(level)
            logits.append(self.classes(hidden))
            deltas.append(self.deltas(hidden if self.box_tower is None else self.box_tower(level)))
        return by_anchor(logits, self.class_count), by_anchor(deltas, 4 * self.box_count).unflatten(2, (-1, 4))

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        config, options = self.config, self.config.RETINANET
        anchors = self.grid(*batch.pixels.shape[2:])
        targets = retina_targets(anchors, batch, self.anchor_rules, config.conventions.retina, self.kernels)
        logits, deltas = self.predict(batch)
        deltas = box_ops.take(deltas, (targets.labels - 1).clamp(0, self.box_count - 1)[..., None])[:, :, 0].float()
        classes = self.kernels.focal_loss(logits, targets.labels, targets.valid, options.LOSS_ALPHA, options.LOSS_GAMMA)
        boxes = box_loss(deltas, targets.deltas, targets.labels > 0, options.BBOX_REG_BETA)
        group = config.TRAIN.IMS_PER_BATCH if config.conventions.retina.divisor == "group" else 1
        return {
            "loss_cls": group_mean(classes, targets.positives, group),
            "loss_bbox": group_mean(boxes, targets.positives, group) * options.BBOX_REG_WEIGHT,
        }

    def detect(self, batch: Batch) -> Detections:
        logits, deltas = self.predict(batch)
        return self.select(logits, deltas, batch)

    def select(self, logits: Tensor, deltas: Tensor, batch: Batch) -> Detections:
        """Each level's best pairs of anchor and class, thinned by NMS within each class (section 4.1)."""
        config, conventions = self.config, self.config.conventions
        anchors = self.grid(*batch.pixels.shape[2:])
        chosen, classes, scores = self._best_pairs(logits, anchors.counts)
        passes = scores > self.score_threshold
        if conventions.retina.coarsest_unfiltered:
            passes = passes | (chosen >= sum(anchors.counts[:-1]))
        deltas = box_ops.take(deltas.flatten(1, 2), chosen * self.box_count + classes.clamp(max=self.box_count - 1))
        boxes = box_ops.decode(anchors.boxes[chosen], deltas.float(), config.BBOX_XFORM_CLIP)
        boxes = to_original_pixels(boxes, batch, conventions.offset)
        uncut, boxes = boxes, box_ops.clip(boxes, batch.original_sizes[:, None], conventions.offset)

        # One NMS serves all classes once each class's boxes are moved to a region of their own.
        side = batch.original_sizes.amax(1)[:, None, None]
        regions = classes[..., None] * (0 if config.TEST.CLASS_AGNOSTIC_NMS else 1)
        if conventions.retina.clips_before_nms:
            apart = boxes + regions * (side + 1)
        else:
            apart = uncut.clamp(-side, 2 * side) + regions * (3 * side + 1)
        kept = self.kernels.nms(apart, passes & (scores > 0), suppression_limit(config.TEST.NMS, conventions))
        top_score = scores[:, 0]
        scores = torch.where(kept, scores, 0)
        return best_detections(boxes, scores, classes + 1, config.TEST.DETECTIONS_PER_IM, top_score)

    def _best_pairs(self, logits: Tensor, counts: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        """Their anchors, classes (from 0) and scores, each [B, N] and best first."""
        # A level's best pairs lie among as many anchors, ranked by their best class, which is a far shorter search.
        limit, classes = self.config.RETINANET.PRE_NMS_TOP_N, self.class_count
        anchors, valid = best_of_each_level(logits.amax(2).float(), counts, limit)  # [B, levels, N]
        scores = box_ops.take(logits, anchors.flatten(1)).float().sigmoid().view(*anchors.shape, classes)
        scores = (scores * valid[..., None]).flatten(2)
        scores, pairs = scores.topk(min(limit, scores.shape[2]), dim=2)
        scores, order = scores.flatten(1).sort(dim=1, descending=True)
        chosen = anchors.gather(2, pairs // classes).flatten(1).gather(1, order)
        return chosen, (pairs % classes).flatten(1).gather(1, order), scores
