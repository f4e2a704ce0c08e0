"""What every detector has: a backbone and a neck that make feature maps, `losses` to learn by, and `detect`."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from rcnn_cli.config.schema import Config
from rcnn_cli.model.backbone.fpn import Neck
from rcnn_cli.model.backbone.interface import Backbone
from rcnn_cli.model.layers import Conv, KernelModule
from rcnn_cli.ops.kernels import Kernels
from rcnn_cli.ops.pyramid import Pyramid
from rcnn_cli.structures import Batch, Detections

BODY = ("body.", "box_head.trunk.res5.")  # the names of the layers that a classifier's weights fill


class ParameterGroup(NamedTuple):
    parameters: Iterable[nn.Parameter]
    lr_factor: float  # on the schedule's learning rate
    weight_decay: float


def deciding_groups(groups: list[ParameterGroup]) -> dict[nn.Parameter, int]:
    """For each parameter, the index of the group that it follows: the last that has it."""
    return {parameter: index for index, group in enumerate(groups) for parameter in group.parameters}


def _slowed_by_depth(
    groups: list[ParameterGroup], blocks: list[list[nn.Parameter]], decay: float
) -> list[ParameterGroup]:
    """Layer-wise decay of the rate (Clark et al. 2020): what the early `blocks` know suits any data."""
    group_of = deciding_groups(groups)
    return groups + [
        ParameterGroup(members, group.lr_factor * decay**above, group.weight_decay)
        for above, block in enumerate(reversed(blocks))
        for index, group in enumerate(groups)
        if (members := [parameter for parameter in block if group_of[parameter] == index])
    ]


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
        solver, conventions = self.config.SOLVER, self.config.conventions

        def named(start: tuple[str, ...] = ("",), end: str = "") -> list[nn.Parameter]:
            return [each for name, each in self.named_parameters() if name.startswith(start) and name.endswith(end)]

        body = set(named(BODY))
        norms = [layer.weight for layer in self.modules() if isinstance(layer, nn.GroupNorm) and layer.affine]
        groups = [
            ParameterGroup(named(BODY), solver.BODY_LR_FACTOR, solver.WEIGHT_DECAY),
            ParameterGroup([each for each in named() if each not in body], 1, solver.WEIGHT_DECAY),
            ParameterGroup(norms, 1, solver.WEIGHT_DECAY_GN),
            ParameterGroup(named(end=".bias"), conventions.bias_rate, solver.WEIGHT_DECAY * conventions.bias_decay),
            ParameterGroup(self.body.undecayed_parameters(), solver.BODY_LR_FACTOR, 0),
        ]
        return groups if solver.LAYER_DECAY == 1 else _slowed_by_depth(groups, self.body.blocks(), solver.LAYER_DECAY)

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
