"""What every detector has: a backbone that turns images into feature maps, `losses` to learn by, and `detect`."""

import copy
from abc import ABC, abstractmethod
from typing import Self

import torch
from torch import Tensor

from rcnn_cli.config.architectures import body_of
from rcnn_cli.config.schema import Config
from rcnn_cli.model.backbone.fpn import Fpn, LastStage
from rcnn_cli.model.backbone.resnet import ResNet, stage_channels
from rcnn_cli.model.layers import Conv, KernelModule
from rcnn_cli.ops.kernels import Kernels
from rcnn_cli.ops.pyramid import Pyramid
from rcnn_cli.structures import Batch, Detections


class Detector(KernelModule, ABC):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.body = config, ResNet(config)
        self.fpn = Fpn(config) if config.FPN.FPN_ON else LastStage(stage_channels(config, body_of(config).last_stage))
        if config.TRAIN.FREEZE_CONV_BODY:
            self.requires_grad_(False)

    def features(self, batch: Batch) -> list[Tensor]:
        maps: list[Tensor] = self.fpn(self.body(batch.pixels))
        return maps

    def pyramid(self, batch: Batch) -> Pyramid:
        """The same maps, for stages that read them at places of their own choosing."""
        return Pyramid(self.features(batch))

    @abstractmethod
    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Each term by name, averaged over the batch's groups of `TRAIN.IMS_PER_BATCH` images."""

    @abstractmethod
    def detect(self, batch: Batch) -> Detections: ...

    def with_kernels(self, kernels: Kernels) -> Self:
        for part in self.modules():
            if isinstance(part, KernelModule):
                part.kernels = kernels
        return self

    def fused_for_inference(self, dtype: torch.dtype) -> Self:
        """A copy for inference alone, whose weights are already folded and of the type that it will be fed."""
        model = copy.deepcopy(self).requires_grad_(False)
        for layer in model.modules():
            if isinstance(layer, Conv):
                layer.fuse(dtype)
        return model
