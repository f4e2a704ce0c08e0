"""The mask branch (Mask R-CNN section 3): a small map of each RoI that says which of its cells are the object."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rcnn_cli.config.conventions import Conventions
from rcnn_cli.config.model_schema import MaskHeadConfig
from rcnn_cli.config.schema import TrainConfig
from rcnn_cli.model.layers import Conv, Init, KernelModule, Upsample, is_hooked
from rcnn_cli.model.losses import group_mean
from rcnn_cli.model.roi_heads.pooler import Pooler
from rcnn_cli.model.roi_heads.targets import RoiTargets, max_foreground
from rcnn_cli.ops import boxes as box_ops
from rcnn_cli.ops.kernels import PLAIN, Kernels
from rcnn_cli.ops.masks import crop_masks
from rcnn_cli.ops.pyramid import Pyramid
from rcnn_cli.structures import Batch, map_tensors


class MaskTargets(NamedTuple):
    """The foreground RoIs. Each is [B, F, ...]."""

    rois: Tensor
    labels: Tensor
    valid: Tensor
    masks: Tensor


def mask_targets(
    sampled: RoiTargets, batch: Batch, side: int, train: TrainConfig, conventions: Conventions, kernels: Kernels = PLAIN
) -> MaskTargets:
    """Mask R-CNN section 3.1: the part of its object's mask that lies in each foreground RoI, as `side` x `side`."""
    first = map_tensors(lambda field: field[:, : max(1, max_foreground(train))], sampled)
    windows = box_ops.native_corners(first.original_rois, conventions.offset)
    gt_index = first.gt_index
    has_mask = box_ops.area(batch.gt_extents) > 0
    valid = (first.labels > 0) & has_mask.gather(1, gt_index)
    if conventions.masks_by_outline:
        outlines = box_ops.native_corners(batch.gt_extents, -conventions.offset)
        gt_index = kernels.match(first.original_rois, valid, outlines, has_mask).gt_index
    masks = crop_masks(batch.gt_masks, batch.gt_extents, gt_index, windows, side)
    return MaskTargets(first.rois, first.labels, valid, masks)


class MaskHead(KernelModule):
    def __init__(
        self,
        pool: Pooler,
        convs: Callable[[Tensor], Tensor],
        channels: int,
        class_count: int,
        init: Init,
        options: MaskHeadConfig,
        train: TrainConfig,
        conventions: Conventions,
    ) -> None:
        """`convs` are run on each pooled RoI, and put out `channels`."""
        super().__init__()
        self.pool, self.convs = pool, convs
        self.options, self.train_config, self.conventions = options, train, conventions
        self.upsample = Upsample(channels, options.DIM_REDUCED, init)
        self.logits = Conv(options.DIM_REDUCED, class_count if options.CLS_SPECIFIC_MASK else 1, 1, init=init)

    def forward(self, pyramid: Pyramid, rois: Tensor, labels: Tensor, valid: Tensor) -> Tensor:
        """The logits of each RoI's mask for its class in `labels`, [B, R, M, M]."""
        labels = labels.clamp(max=self.logits.weight.shape[0] - 1)
        predict = self.predict if is_hooked(self) else self.predict_fused
        return self.kernels.on_rows(predict, valid, self.pool(pyramid, rois), labels)

    def predict(self, pooled: Tensor, labels: Tensor) -> Tensor:
        """The paper's figure 4: convolutions, an upsampling, and a mask for every class, of which one is taken."""
        every_class: Tensor = self.logits(self.upsample(self.convs(pooled)).relu())
        return torch.take_along_dim(every_class, labels[:, None, None, None], 1)[:, 0].float()

    def losses(self, pyramid: Pyramid, sampled: RoiTargets, batch: Batch) -> dict[str, Tensor]:
        """Binary cross-entropy over the cells of each foreground RoI, so that the classes do not compete."""
        train = self.train_config
        targets = mask_targets(sampled, batch, self.options.RESOLUTION, train, self.conventions, self.kernels)
        logits = self(pyramid, targets.rois, targets.labels, targets.valid)
        errors = F.binary_cross_entropy_with_logits(logits, targets.masks.float(), reduction="none").mean((2, 3))
        sums = torch.where(targets.valid, errors, 0).sum(1)
        return {
            "loss_mask": self.options.WEIGHT_LOSS_MASK * group_mean(sums, targets.valid.sum(1), train.IMS_PER_BATCH)
        }

    def predict_fused(self, pooled: Tensor, labels: Tensor) -> Tensor:
        """`predict` by matrix products, in which the other classes' masks are never computed."""
        cells = self.upsample.as_product(self.convs(pooled)).relu()
        side = cells.shape[1]
        # Picked by a product, because the gradient of a look-up is summed in no fixed order on a GPU.
        picks = (labels[:, None] == torch.arange(self.logits.weight.shape[0], device=labels.device)).float()
        weight, bias = (picks @ part.view(part.shape[0], -1).float() for part in self.logits.parameters())
        cells = cells.reshape(cells.shape[0], -1, weight.shape[1])
        # With one column, the gradient is an outer product, for which PyTorch would call on Triton and a C compiler.
        columns = F.pad(weight[:, :, None], (0, 7 if cells.is_cuda else 0)).to(cells.dtype)
        logits = (cells @ columns)[..., 0].float() + bias
        return logits.view(-1, side, side, 2, 2).transpose(2, 3).reshape(-1, 2 * side, 2 * side)
