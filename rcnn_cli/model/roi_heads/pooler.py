"""Cutting each RoI's features out of the pyramid, at a fixed size."""

import torch
from torch import Tensor

from rcnn_cli.config.architectures import body_of
from rcnn_cli.config.model_schema import BoxHeadConfig, MaskHeadConfig
from rcnn_cli.config.schema import Config
from rcnn_cli.model.layers import KernelModule
from rcnn_cli.ops.pyramid import Pyramid
from rcnn_cli.ops.roi_align import roi_levels, roi_windows


class Pooler(KernelModule):
    def __init__(self, config: Config, head: BoxHeadConfig | MaskHeadConfig) -> None:
        super().__init__()
        self.config = config
        self.bins = head.ROI_XFORM_RESOLUTION
        self.samples = head.ROI_XFORM_SAMPLING_RATIO
        self.finest_stride = 2**config.FPN.ROI_MIN_LEVEL if config.FPN.FPN_ON else body_of(config).stride

    def forward(self, pyramid: Pyramid, rois: Tensor) -> Tensor:
        """[B, R, C, bins, bins], channels last, for `rois` [B, R, 4]."""
        fpn = self.config.FPN
        levels = roi_levels(rois, fpn) - fpn.ROI_MIN_LEVEL if fpn.FPN_ON else torch.zeros_like(rois[..., 0]).long()
        windows = roi_windows(rois, self.finest_stride * 2.0**levels, self.config.conventions)
        return self.kernels.roi_align(pyramid, windows, levels, self.bins, self.samples).permute(0, 1, 4, 2, 3)
