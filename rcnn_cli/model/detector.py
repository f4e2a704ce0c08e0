"""What every detector has: a backbone and a neck that make feature maps, `losses` to learn by, and `detect`."""

import copy
from abc import ABC, abstractmethod
from typing import Self

import torch
from torch import Tensor

from rcnn_cli.config.schema import Config
from rcnn_cli.model.backbone.fpn import Neck
from rcnn_cli.model.backbone.interface import Backbone
from rcnn_cli.model.layers import Conv, KernelModule
from rcnn_cli.model.parameter_groups import ParameterGroup, default_groups
from rcnn_cli.ops.kernels import Kernels
from rcnn_cli.ops.pyramid import Pyramid
from rcnn_cli.structures import Batch, Detections


class Detector(KernelModule, ABC):
    def __init__(self, config: Config, body: Backbone, fpn: Neck) -> None:
        super().__init__()
        self.config, self.body, self.fpn = config, body, fpn

    def features(self, batch: Batch) -> list[Tensor]:
        """The maps that the heads read, the finest first."""
        maps: list[Tensor] = self.fpn(self.body(batch.pixels), batch.pixels)
        return maps

    def pyramid(self, batch: Batch) -> Pyramid:
        """The same maps, ready for RoIAlign."""
        return Pyramid(self.features(batch))

    @abstractmethod
    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Each term by name, averaged over the batch. Training minimises their sum, and logs each of them."""

    @abstractmethod
    def detect(self, batch: Batch) -> Detections: ...

    def forward(self, batch: Batch) -> Detections:
        return self.detect(batch)

    def parameter_groups(self) -> list[ParameterGroup]:
        """How fast each parameter learns, and how it decays. One that is in several groups follows the last."""
        return default_groups(self, self.body, self.config)

    def with_kernels(self, kernels: Kernels) -> Self:
        """Have every part call `kernels`, which may be faster than the plain ones."""
        for part in self.modules():
            if isinstance(part, KernelModule):
                part.kernels = kernels
        return self

    def fused_for_inference(self, dtype: torch.dtype) -> Self:
        """A copy that no longer learns, whose convolutions have their norms folded in and are of `dtype`.

        It shares this model's forward hooks, those that are added later too.
        """
        hooks = [each for part in self.modules() for name, each in vars(part).items() if name.startswith("_forward_")]
        model = copy.deepcopy(self, {id(each): each for each in hooks}).requires_grad_(False).eval()
        for layer in model.modules():
            if isinstance(layer, Conv):
                layer.fuse(dtype)
        return model
