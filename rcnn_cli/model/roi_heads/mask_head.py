"""The mask branch (Mask R-CNN section 3): a small map of each RoI that says which of its cells are the object."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rcnn_cli.config.architectures import MASK_HEADS
from rcnn_cli.config.schema import Config
from rcnn_cli.model.layers import Conv, KernelModule, conv_stack, msra, normal
from rcnn_cli.model.losses import group_mean
from rcnn_cli.model.roi_heads.box_head import BoxHead, Res5Trunk
from rcnn_cli.model.roi_heads.pooler import Pooler
from rcnn_cli.model.roi_heads.targets import RoiTargets, most_foreground
from rcnn_cli.ops import boxes as box_ops
from rcnn_cli.ops.kernels import Match
from rcnn_cli.ops.masks import crop_masks
from rcnn_cli.ops.pyramid import Pyramid
from rcnn_cli.structures import Batch


class MaskTargets(NamedTuple):
    """The foreground RoIs. Each is [B, F, ...]."""

    rois: Tensor
    labels: Tensor
    valid: Tensor
    masks: Tensor


def mask_targets(sampled: RoiTargets, batch: Batch, config: Config, match: Match) -> MaskTargets:
    """Mask R-CNN section 3.1: the part of its object's mask that lies in each foreground RoI."""
    first = RoiTargets(*(field[:, : max(1, most_foreground(config))] for field in sampled))
    windows = box_ops.native_corners(first.original_rois, config.conventions.offset)
    objects = first.objects
    has_mask = box_ops.area(batch.gt_extents) > 0
    valid = (first.labels > 0) & has_mask.gather(1, objects)
    if config.conventions.masks_by_outline:
        outlines = box_ops.native_corners(batch.gt_extents, -config.conventions.offset)
        objects = match(first.original_rois, valid, outlines, has_mask).gt_index
    masks = crop_masks(batch.gt_masks, batch.gt_extents, objects, windows, config.MRCNN.RESOLUTION)
    return MaskTargets(first.rois, first.labels, valid, masks)


class MaskHead(KernelModule):
    convs: Callable[[Tensor], Tensor]

    def __init__(self, config: Config, channels: int, box_head: BoxHead) -> None:
        super().__init__()
        self.config = config
        options = config.MRCNN
        kind = MASK_HEADS[config.MRCNN.ROI_MASK_HEAD]
        init = msra if options.CONV_INIT == "MSRAFill" else normal(0.001)
        width = options.DIM_REDUCED
        if kind.is_res5:
            assert isinstance(box_head.trunk, Res5Trunk)
            # A method and not the module, whose weights would then be stored under two names.
            self.pool = box_head.pool
            self.convs = box_head.trunk.res5.forward
            inputs = box_head.trunk.channels
        else:
            norm = config.GROUP_NORM if kind.group_norm else None
            self.pool = Pooler(config, options)
            inputs = options.CONV_HEAD_DIM or width
            self.convs = conv_stack(channels, inputs, kind.convs or 0, norm, init, options.DILATION)
        self.upsample = nn.ConvTranspose2d(inputs, width, 2, stride=2)
        init(self.upsample.weight)
        nn.init.zeros_(self.upsample.get_parameter("bias"))
        self.logits = Conv(width, config.MODEL.NUM_CLASSES if options.CLS_SPECIFIC_MASK else 1, 1, init=init)

    def forward(self, pyramid: Pyramid, rois: Tensor, labels: Tensor, valid: Tensor) -> Tensor:
        """The logits of each RoI's own class, [B, R, M, M]. The other classes' are never computed."""
        labels = labels.clamp(max=self.logits.weight.shape[0] - 1)
        return self.kernels.on_rows(self._logits, valid, self.pool(pyramid, rois), labels)

    def _logits(self, pooled: Tensor, labels: Tensor) -> Tensor:
        x = self.convs(pooled).permute(0, 2, 3, 1)
        # A 2x2 transposed convolution of stride 2 is a matrix that turns each cell into four.
        matrix = self.upsample.weight.permute(2, 3, 1, 0).flatten(0, 2).to(x.dtype)
        cells = self.kernels.linear(x, matrix, self.upsample.get_parameter("bias").repeat(4).to(x.dtype)).relu()
        # Picked by a product, because the gradient of a look-up is summed in no fixed order on a GPU.
        picks = (labels[:, None] == torch.arange(self.logits.weight.shape[0], device=labels.device)).float()
        weight, bias = (picks @ part.view(part.shape[0], -1).float() for part in self.logits.parameters())
        cells = cells.reshape(x.shape[0], -1, weight.shape[1])
        # With one column, the gradient is an outer product, for which PyTorch would call on Triton and a C compiler.
        columns = F.pad(weight[:, :, None], (0, 7 if cells.is_cuda else 0)).to(x.dtype)
        logits = (cells @ columns)[..., 0].float() + bias
        side = x.shape[1]
        return logits.view(-1, side, side, 2, 2).transpose(2, 3).reshape(-1, 2 * side, 2 * side)

    def losses(self, pyramid: Pyramid, targets: MaskTargets) -> dict[str, Tensor]:
        logits = self(pyramid, targets.rois, targets.labels, targets.valid)
        errors = F.binary_cross_entropy_with_logits(logits, targets.masks.float(), reduction="none").mean((2, 3))
        sums = torch.where(targets.valid, errors, 0).sum(1)
        loss = group_mean(sums, targets.valid.sum(1), self.config.TRAIN.IMS_PER_BATCH)
        return {"loss_mask": self.config.MRCNN.WEIGHT_LOSS_MASK * loss}
