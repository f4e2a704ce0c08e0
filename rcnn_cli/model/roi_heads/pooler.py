"""Cutting each RoI's features out of the pyramid, at a fixed size."""

import torch
from torch import Tensor

from rcnn_cli.config.conventions import Conventions
from rcnn_cli.config.model_schema import BoxHeadConfig, FpnConfig, KeypointHeadConfig, MaskHeadConfig
from rcnn_cli.model.layers import KernelModule
from rcnn_cli.ops.pyramid import Pyramid
from rcnn_cli.ops.roi_align import roi_levels, roi_windows

HeadConfig = BoxHeadConfig | MaskHeadConfig | KeypointHeadConfig


class Pooler(KernelModule):
    def __init__(self, head: HeadConfig, fpn: FpnConfig, finest_stride: int, conventions: Conventions) -> None:
        super().__init__()
        self.head, self.bins, self.samples = head, head.ROI_XFORM_RESOLUTION, head.ROI_XFORM_SAMPLING_RATIO
        self.fpn, self.finest_stride, self.conventions = fpn, finest_stride, conventions

    def forward(self, pyramid: Pyramid, rois: Tensor) -> Tensor:
        """[B, R, C, bins, bins], channels last, for `rois` [B, R, 4]. A larger RoI is cut from a coarser level."""
        fpn = self.fpn
        levels = roi_levels(rois, fpn) - fpn.ROI_MIN_LEVEL if fpn.FPN_ON else torch.zeros_like(rois[..., 0]).long()
        windows = roi_windows(rois, self.finest_stride * 2.0**levels, self.conventions)
        return self.kernels.roi_align(pyramid, windows, levels, self.bins, self.samples).permute(0, 1, 4, 2, 3)
