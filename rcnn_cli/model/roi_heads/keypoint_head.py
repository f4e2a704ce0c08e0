"""The keypoint branch (Mask R-CNN section 5): for each point, a map of the RoI in which exactly one cell is right."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from rcnn_cli.config.conventions import Conventions
from rcnn_cli.config.model_schema import KeypointHeadConfig
from rcnn_cli.config.schema import TrainConfig
from rcnn_cli.model.coordinates import to_input_pixels
from rcnn_cli.model.layers import Conv, KernelModule, Upsample, conv_stack, msra, normal
from rcnn_cli.model.losses import group_mean
from rcnn_cli.model.roi_heads.pooler import Pooler
from rcnn_cli.model.roi_heads.targets import candidates_of, max_foreground
from rcnn_cli.ops import boxes as box_ops
from rcnn_cli.ops.heatmaps import cells_of, peaks, upsampling_matrix
from rcnn_cli.ops.kernels import PLAIN, Kernels
from rcnn_cli.ops.pyramid import Pyramid
from rcnn_cli.ops.sampling import sample
from rcnn_cli.structures import Batch, Detections, Proposals


class KeypointTargets(NamedTuple):
    rois: Tensor  # [B, F, 4], in network-input pixels
    valid: Tensor  # [B, F]
    cells: Tensor  # [B, F, J]
    counted: Tensor  # [B, F, J]: the point is labelled, and lies in the RoI


def keypoint_targets(
    proposals: Proposals,
    batch: Batch,
    options: KeypointHeadConfig,
    train: TrainConfig,
    offset: int,
    kernels: Kernels = PLAIN,
) -> KeypointTargets:
    """A sample of its own, from the foreground boxes that hold a labelled point of their object."""
    candidates = candidates_of(proposals, batch, train.JITTERED_BOXES, offset)
    matches = kernels.match(candidates.boxes, candidates.valid, batch.gt_boxes, batch.gt_valid)
    points = box_ops.take(batch.gt_keypoints.flatten(2), matches.gt_index).unflatten(2, (-1, 3))
    cells, counted = cells_of(points, box_ops.native_corners(candidates.boxes, offset), options.HEATMAP_SIZE)
    eligible = (matches.iou >= train.FG_THRESH) & counted.any(2)
    count = max(1, options.ROIS_PER_IM or max_foreground(train))
    keys = kernels.random_keys(candidates.ids, batch.seeds + 2)  # other draws than the box head's
    drawn = sample(eligible, eligible, keys, count, count)
    rois, cells, counted = (box_ops.take(each, drawn.indices) for each in (candidates.boxes, cells, counted))
    rois = to_input_pixels(rois, batch, offset)
    return KeypointTargets(rois, drawn.valid, cells, counted & drawn.valid[..., None])


class KeypointHead(KernelModule):
    upsampling: Tensor

    def __init__(
        self, pool: Pooler, channels: int, options: KeypointHeadConfig, train: TrainConfig, conventions: Conventions
    ) -> None:
        super().__init__()
        self.pool, self.options, self.train_config, self.conventions = pool, options, train, conventions
        conv_init, last_init = (msra, msra) if options.CONV_INIT == "MSRAFill" else (normal(0.01), normal(0.001))
        width, count = options.CONV_HEAD_DIM, options.NUM_KEYPOINTS
        self.convs = conv_stack(
            channels, width, options.NUM_STACKED_CONVS, None, conv_init, size=options.CONV_HEAD_KERNEL
        )
        doubles = options.USE_DECONV_OUTPUT
        self.logits = Upsample(width, count, last_init, size=4) if doubles else Conv(width, count, 1, init=last_init)
        factor = max(1, options.UP_SCALE)
        matrix = upsampling_matrix(options.HEATMAP_SIZE // factor, factor, conventions.keypoints.fading_edges)
        self.register_buffer("upsampling", matrix, persistent=False)

    def forward(self, pyramid: Pyramid, rois: Tensor, valid: Tensor) -> Tensor:
        """The logits of each RoI's heatmaps, [B, R, J, S, S]."""
        return self.kernels.on_rows(self.predict, valid, self.pool(pyramid, rois))

    def predict(self, pooled: Tensor) -> Tensor:
        """The paper's table 5 head: convolutions, a learnt upsampling and a bilinear one."""
        coarse: Tensor = self.logits(self.convs(pooled)).float()
        return self.upsampling @ coarse @ self.upsampling.T

    def losses(self, pyramid: Pyramid, proposals: Proposals, batch: Batch) -> dict[str, Tensor]:
        """Cross-entropy over the cells of each map, as if each cell were a class."""
        options, train, group = self.options, self.train_config, self.train_config.IMS_PER_BATCH
        targets = keypoint_targets(proposals, batch, options, train, self.conventions.offset, self.kernels)
        log_scores = self(pyramid, targets.rois, targets.valid).flatten(3).log_softmax(3)
        errors = torch.where(targets.counted, -log_scores.gather(3, targets.cells[..., None])[..., 0], 0)
        counts = targets.counted.sum((1, 2))
        # Detectron draws another minibatch if one has too few points. Here its boxes are still learnt.
        is_enough = counts.view(-1, group).sum(1, keepdim=True) > options.MIN_KEYPOINT_COUNT_FOR_VALID_MINIBATCH
        sums = errors.sum((1, 2)) * is_enough.expand(-1, group).flatten()
        if not options.NORMALIZE_BY_VISIBLE_KEYPOINTS:
            counts = torch.full_like(sums, train.BATCH_SIZE_PER_IM * train.FG_FRACTION * options.NUM_KEYPOINTS)
        return {"loss_keypoints": options.LOSS_WEIGHT * group_mean(sums, counts, group)}

    def points(self, heatmaps: Tensor, found: Detections, batch: Batch) -> Tensor:
        """Each detection's x, y and confidence [B, D, J, 3], in the image's original pixels."""
        conventions, scales = self.conventions.keypoints, batch.scales[:, None]
        scales = scales if conventions.found_in_input_pixels else torch.ones_like(scales)
        boxes = box_ops.native_corners(found.boxes, self.conventions.offset) * torch.cat([scales, scales], 2)
        find = partial(peaks, least_side=self.options.INFERENCE_MIN_SIZE)
        points = self.kernels.on_rows(find, found.valid, heatmaps, boxes)
        return torch.cat([points[..., :2] / scales[:, None] - conventions.shift, points[..., 2:]], 3)
